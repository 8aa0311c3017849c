"""`Reference`: the caller's own model, which is the truth that exports, rewrites and programs are held to."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xnnquant.capture import widening
from xnnquant.capture.exporting import Model, check_model, copy_model, export_graph, in_mode, is_exported
from xnnquant.capture.signature import Signature
from xnnquant.capture.snapshot import Attribute, Snapshot
from xnnquant.graph.nodes import operator_name
from xnnquant.graph.torch_private import pytree
from xnnquant.graph.tracing import same_random_numbers
from xnnquant.runtime.targets import Call

Outputs = list[Any]  # the leaves of what one call returns
Written = Mapping[str, Sequence[int]]  # for each method, the positions of the inputs that it writes to

# How close a float graph must come to the model. Sums in another order differ far less, unless they are in 16 bits.
SAME_DB, _SAME_DB_IN_16_BITS = 50.0, 20.0
_MOST_BYTES = 256 << 20  # of the outputs of one sequence
_FEWEST_ANSWERS = 16
SORTS = ("sort", "argsort")


class _StableSorts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator_name(func) not in SORTS or not args:
            return func(*args, **kwargs or {})
        options = dict(zip(("dim", "descending"), args[1:], strict=False)) | (kwargs or {}) | {"stable": True}
        return getattr(torch, operator_name(func))(args[0], **options)


class Reference:
    """Runs the model as it was when this was made, and leaves it as it finds it.

    A model of another precision is run as a float32 copy, so that its own rounding does not count as our error.
    """

    def __init__(
        self, model: Model, find_method: Callable[[Any, str], Any] = lambda model, _: model, *, is_private: bool = False
    ) -> None:
        """Nobody else changes the parameters of a private model, so they need no copy."""
        self.dtypes, self._is_private = widening.original_dtypes(model), is_private
        is_half = any(dtype.itemsize < 4 for dtype in self.dtypes)
        self.same_db = _SAME_DB_IN_16_BITS if is_half else SAME_DB
        self.changed: dict[str, Attribute] = {}  # the plain attributes that any call has changed
        self._find_method, self._own = find_method, model
        self._dtype = torch.float32  # of the inputs
        self.error: BaseException = RuntimeError()  # of the last call that failed
        self.has_sorts = False
        self.out_spec: Any = None  # how the last call's outputs were nested
        if is_exported(model) or not isinstance(model, nn.Module):
            self._use(export_graph(model, (), {}, None))
        elif widening.needs_plain_copy(model):
            self._use(copy_model(model, {id(each): each for each in model.parameters() if widening.is_plain(each)}))
        else:
            self._use(model)

    def _use(self, model: nn.Module) -> None:
        self.model, self._first = model, Snapshot(model, with_parameters=not self._is_private)

    def fit_to(self, signature: Signature, example: Call) -> None:
        """A forward that casts to its dtype by name runs only with weights of that dtype."""
        dtypes = widening.other_dtypes(self._own)
        is_widened = self.model is not self._own and isinstance(self._own, nn.Module) and not is_exported(self._own)
        if is_widened and len(dtypes) == 1 and self.answers({example.method: signature}, [example])[0] is None:
            self._use(self._own)  # type: ignore[arg-type]
            (self._dtype,) = dtypes

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Within this, the model starts from its first state, and may be changed."""
        now = Snapshot(self.model, like=self._first, with_parameters=not self._is_private)
        self._first.restore()
        try:
            yield
        finally:
            self._first.restore()  # what has been replaced since may have been written to
            now.restore()

    @contextlib.contextmanager
    def running(self, seed: int = 0) -> Iterator[None]:
        """As export sees it: without the fused attention kernels, which give other values at padded positions."""
        was_fast = torch.backends.mha.get_fastpath_enabled()
        with self.borrowed(), same_random_numbers(), in_mode(self.model, training=False):
            torch.default_generator.manual_seed(seed)
            torch.backends.mha.set_fastpath_enabled(False)
            try:
                with torch.inference_mode(self._first.has_inference_tensors), torch.no_grad(), self.ties_in_order():
                    yield
            finally:
                torch.backends.mha.set_fastpath_enabled(was_fast)
            self.changed |= {each.path: each for each in self._first.changed_attributes()}

    def ties_in_order(self) -> contextlib.AbstractContextManager[Any]:
        """A sort without stable=True may put equal values in any order. Here all keep theirs, as in a program."""
        return _StableSorts() if self.has_sorts else contextlib.nullcontext()

    def call(self, method: str, args: Any, kwargs: Any, written: Sequence[int] = ()) -> Outputs:
        """Only while `running`. As in a program, the flat inputs at the positions `written` come first."""
        args, kwargs = widening.as_dtype(copied((args, kwargs)), [torch.float32], self._dtype)
        outputs, spec = pytree.tree_flatten(self._find_method(self.model, method)(*args, **kwargs))
        self.out_spec = spec
        inputs = pytree.tree_leaves((args, kwargs))
        outputs = [*(inputs[position] for position in written), *outputs]
        with torch.inference_mode(False):
            return widening.as_dtype(copied(outputs), widening.OTHER_FLOATS)  # one may be the state itself

    def answers(
        self, signatures: Mapping[str, Signature], calls: Sequence[Call], written: Written | None = None
    ) -> list[Outputs | None]:
        """For calls in a row, until they take too much memory. None for a call that fails, and a random output."""
        found, is_random = self._answers(signatures, calls, written or {}, seed=0)
        again = self._answers(signatures, calls, written or {}, seed=1)[0] if is_random else []
        for outputs, others in zip(found, again, strict=False):
            for index, pair in enumerate(zip(outputs or (), others or (), strict=False)):
                if outputs and isinstance(pair[0], Tensor) and not torch.equal(*pair):
                    outputs[index] = None
        return found

    def _answers(
        self, signatures: Mapping[str, Signature], calls: Sequence[Call], written: Written, seed: int
    ) -> tuple[list[Outputs | None], bool]:
        found, size = list[Outputs | None](), 0
        with self.running(seed):
            random_state = torch.get_rng_state()
            for method, inputs in calls:
                try:
                    found.append(self.call(method, *signatures[method].unflatten(inputs), written.get(method, ())))
                except Exception as error:  # the model's own code may raise anything
                    found.append(None)
                    self.error = error.with_traceback(None)
                size += sum(leaf.nbytes for leaf in found[-1] or () if isinstance(leaf, Tensor))
                if size > _MOST_BYTES and len(found) >= _FEWEST_ANSWERS:
                    break
            return found, not torch.equal(random_state, torch.get_rng_state())


def reference_of(model: Model) -> Reference:
    """For what a user has passed as a model."""
    check_model(model)
    return Reference(model)


def copied(tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda leaf: leaf.detach().clone(), tree)
