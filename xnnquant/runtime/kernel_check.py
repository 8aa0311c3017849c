"""Refuse what the runtime cannot run, before any calibration.

Most calls are known to run by their operator and dtypes. One of each other kind is lowered and run alone, on made-up
values. So the verdict is that of the installed runtime, and a model of common operators costs no time.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from xnnquant.errors import ModelError, ProgramError
from xnnquant.graph import attributes, marks, origins
from xnnquant.graph.nodes import aten, inputs_among, is_tensor, least_of, operator_name, value, written_inputs
from xnnquant.graph.torch_private import HigherOrderOperator, OpOverload, pytree, size_range
from xnnquant.graph.tracing import same_random_numbers
from xnnquant.runtime.executorch_private import parse_program
from xnnquant.runtime.lowering import lower
from xnnquant.runtime.operators import load_kernels
from xnnquant.runtime.suppression import is_suppression
from xnnquant.runtime.targets import HOST, Call

_PLAIN_DTYPES = {torch.float32, torch.float64, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool}
# Lowering writes these with kernels of other names.
_DECOMPOSED = """
    adaptive_avg_pool1d addcdiv addcmul all and avg_pool1d baddbmm batch_norm broadcast_tensors broadcast_to cdist
    celu channel_shuffle chunk clamp_max clamp_min clip col2im concat contiguous conv1d conv2d conv_transpose1d
    conv_transpose2d cosine_similarity count_nonzero diag_embed diff dot dropout einsum empty_like expand_as eye
    flatten group_norm gru hardsigmoid hardswish im2col index_add index_copy index_fill instance_norm invert isfinite
    isin layer_norm lerp linalg_vector_norm linspace log_sigmoid logaddexp logsumexp lstm matmul max_pool1d max_pool2d
    meshgrid mish movedim mv nan_to_num new_full new_ones new_zeros norm one_hot ones_like or outer pad prelu relu6
    reshape reshape_as rms_norm rnn_relu rnn_tanh scaled_dot_product_attention selu silu softplus split_with_sizes
    square std std_mean swapaxes take_along_dim threshold tile to triu type_as unflatten unsafe_view
    upsample_nearest_exact2d view_as weight_norm zeros_like
"""
_WITHOUT_THEIR_NAMES_KERNEL = (aten.view.dtype, aten.round.decimals, aten.scatter.reduce, aten.scatter.value_reduce)
_UP_TO_FOUR_DIMENSIONS = {"convolution", "grid_sampler"}
_WRITTEN_BY_LOWERING = ("xnnquant", "quantized_decomposed", "torchao")
_MISSING_CONTROL_FLOW = {
    "while_loop": "Write it as a scan over the most steps that it can take, or run the loop in the app.",
    "associative_scan": "Write it as a scan.",
    "flex_attention": "Use scaled_dot_product_attention.",
}
# The results of these have sizes that come from a tensor's values, which no input's size limits.
_SIZED_BY_VALUES = {"item", "local_scalar_dense", "repeat_interleave", "bincount", "one_hot"}
_WAYS_AROUND = (
    "Write it with other operators, or move that step into the app: quantize_submodules takes the parts around it. "
    "If the app has a kernel for it, call that as a custom operator with an out variant."
)

_KNOWN_TO_RUN: set[object] = set()  # the kinds of call that this process has tried


def require_kernels(module: GraphModule) -> None:
    """Raise a ModelError that names the first call of a rewritten graph that cannot run."""
    graphs = [module, *attributes.bodies(module)]
    nodes = [node for graph in graphs for node in graph.graph.nodes if node.op == "call_function"]
    nodes = [node for node in nodes if not marks.is_constant(node)]
    for node in nodes:
        if isinstance(node.target, HigherOrderOperator) and node.target.name() in _MISSING_CONTROL_FLOW:
            raise _refusal(node, f"which ExecuTorch lacks. {_MISSING_CONTROL_FLOW[node.target.name()]}")
    doubtful = {_kind(node): node for node in reversed(nodes) if _is_doubtful(node)}
    untried = sorted((node for kind, node in doubtful.items() if kind not in _KNOWN_TO_RUN), key=nodes.index)
    if untried and (len(untried) == 1 or _fault(untried)):
        for node in untried:
            if fault := _fault([node]):
                raise _refusal(node, fault)
    _KNOWN_TO_RUN.update(doubtful)
    _require_bounds(nodes)


def _refusal(node: Node, cause: str) -> ModelError:
    path = origins.module_path(node)
    owner = f"The module {path!r}" if path else "The model's own forward"
    called = node.meta.get(marks.OPERATOR, node.target)
    name = str(getattr(called, "overloadpacket", operator_name(called)))
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    places = [f" ({file}, line {line})" for file, line in frames if "/torch/" not in file.replace("\\", "/")]
    return ModelError(f"{owner} calls {name}{''.join(places[-1:])}, {cause}")


@functools.cache
def _kernels() -> set[str]:
    """Such as 'aten::add.out'."""
    load_kernels()
    from executorch.runtime import Runtime

    return set(Runtime.get().operator_registry.operator_names)


@functools.cache
def _common_names() -> set[str]:
    names = {operator_name(name.removeprefix("aten::")) for name in _kernels()}
    return {*names, *(name.removesuffix("_copy") for name in names), *_DECOMPOSED.split(), *_UP_TO_FOUR_DIMENSIONS}


def _tensors(nodes: Sequence[Node]) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves([value(node) for node in nodes]) if isinstance(leaf, Tensor)]


def _is_doubtful(node: Node) -> bool:
    target = node.target
    if not isinstance(target, OpOverload) or not _tensors([node]) or written_inputs(node) or is_suppression(node):
        return False
    if target.namespace != "aten":  # with an out variant it lowers, and the app may have the kernel
        return target.namespace not in _WRITTEN_BY_LOWERING and "out" not in target.overloadpacket.overloads()
    name = operator_name(target)
    tensors = _tensors([node, *node.all_input_nodes])
    if name in _UP_TO_FOUR_DIMENSIONS and tensors[0].dim() > 4:
        return True
    is_common = name in _common_names() and target not in _WITHOUT_THEIR_NAMES_KERNEL
    return not is_common or any(tensor.dtype not in _PLAIN_DTYPES for tensor in tensors)


def _kind(node: Node) -> object:
    """What decides whether a call runs: all but its sizes and values."""
    options = [leaf for leaf in pytree.tree_leaves((node.args, node.kwargs)) if isinstance(leaf, str | bool)]
    tensors = _tensors([node, *node.all_input_nodes])
    return node.target, *options, *((tensor.dtype, tensor.dim()) for tensor in tensors)


def _fault(nodes: Sequence[Node]) -> str | None:
    """Why these calls do not run. A call that takes no made-up values gets the benefit of the doubt."""
    with same_random_numbers():
        made_up = {node: _made_up_inputs(node) for node in nodes}
    inputs = {node: given for node, given in made_up.items() if given is not None}
    if not inputs:
        return None
    module, tensors = _side_by_side(inputs)
    try:
        exported = torch.export.export(module, tensors)
    except Exception:  # it has exported within the model, where more was known of its values
        return None
    try:
        program = lower({"forward": exported}).program
    except ProgramError:
        return f"which ExecuTorch cannot lower. {_WAYS_AROUND}"
    called = [each for plan in parse_program(program).execution_plan for each in plan.operators]
    missing = {f"{each.name}.{each.overload}".rstrip(".") for each in called} - _kernels()
    if any(name.startswith("aten::") for name in missing):
        return f"and ExecuTorch's runtime has no kernel {', '.join(sorted(missing))}. {_WAYS_AROUND}"
    if missing:  # a custom operator's, which the app may have
        return None
    try:
        HOST.run(program, [Call("forward", list(tensors))])
    except ProgramError as error:
        if operator_name(nodes[0].target).startswith("fft_"):
            return "which ExecuTorch lacks in this form. Give the transform a fixed size."
        dtypes = {tensor.dtype for tensor in _tensors([*nodes, *nodes[0].all_input_nodes])}
        if unusual := sorted(map(str, dtypes - _PLAIN_DTYPES)):
            return f"whose kernel in ExecuTorch does not take {' or '.join(unusual)}. Compute it in float32 or int64."
        return f"which fails in ExecuTorch. {_WAYS_AROUND}\n{error}"
    return None


def _example(size: Any) -> Any:
    """A variable size as in the example. One that the data decides is as small as its range allows, but not below 2."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    if size.node.hint is not None:
        return size.node.hint
    return max(least_of(size), 2)


def _made_up_inputs(node: Node) -> dict[Node, Any] | None:
    """Values that PyTorch takes for this call. An index may have to be zero, and a matrix to be invertible."""
    for fill in (torch.ones, torch.zeros, _identities):

        def made_up(fake: Any, fill: Any = fill) -> Any:
            if not isinstance(fake, Tensor):
                return _example(fake)
            return fill([_example(size) for size in fake.shape]).to(fake.dtype)

        inputs = {source: pytree.tree_map(made_up, value(source)) for source in node.all_input_nodes}
        args, kwargs = map_arg((node.args, node.kwargs), inputs.__getitem__)
        try:
            node.target(*args, **kwargs)  # type: ignore[operator]
        except Exception:
            continue
        return inputs
    return None


def _identities(sizes: list[int]) -> Tensor:
    return torch.eye(*sizes[-2:]).expand(sizes).contiguous() if len(sizes) > 1 else torch.ones(sizes)


def _side_by_side(inputs: dict[Node, dict[Node, Any]]) -> tuple[GraphModule, tuple[Tensor, ...]]:
    graph = Graph()
    tensors: list[Tensor] = []

    def placeholder(tensor: Tensor) -> Node:
        tensors.append(tensor)
        return graph.placeholder(f"input_{len(tensors)}")

    operands = {node: pytree.tree_map_only(Tensor, placeholder, given) for node, given in inputs.items()}
    results = []
    for node, given in operands.items():
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        results.append(graph.call_function(node.target, args, kwargs))  # type: ignore[arg-type]
    graph.output(results)
    return GraphModule({}, graph), tuple(tensors)


def _sizes(node: Node) -> Iterator[torch.SymInt]:
    for leaf in pytree.tree_leaves(value(node)):
        sizes = leaf.shape if isinstance(leaf, Tensor) else [leaf]
        yield from (size for size in sizes if isinstance(size, torch.SymInt))


def _require_bounds(nodes: Sequence[Node]) -> None:
    """The runtime plans its memory ahead. An input's size needs no bound yet, since the samples give it one."""
    makers: dict[Any, Node] = {}  # for each symbol that the data decides, the call that first has it
    for node in nodes:
        for size in _sizes(node):
            known = {symbol for source in node.all_input_nodes for each in _sizes(source) for symbol in _symbols(each)}
            for symbol in _symbols(size) - known:
                makers.setdefault(symbol, node)
    unlimited = {symbol for symbol, node in makers.items() if operator_name(node.target) in _SIZED_BY_VALUES}
    for node in nodes:
        if node.target is aten._assert_scalar.default:
            checked = [_symbols(value(each)) for each in inputs_among(node.args)]
            unlimited -= {symbol for symbols in checked if symbols - unlimited for symbol in symbols}
    for node in filter(is_tensor, nodes if unlimited else ()):
        for size in _sizes(node):
            causes = _symbols(size) & unlimited
            alone = size.node.expr.xreplace(dict.fromkeys(_symbols(size) - causes, 2))
            if causes and size_range(size, alone)[1] is None:
                raise _unbounded(node, makers[min(causes, key=str)])


def _symbols(item: Any) -> set[Any]:
    return set(item.node.expr.free_symbols) if isinstance(item, torch.SymInt | torch.SymBool) else set()


def _unbounded(node: Node, maker: Node) -> ModelError:
    size = "its result's size" if node is maker else f"the number from {operator_name(maker.target)}() that sets it"
    return _refusal(
        node,
        "where the data decides a size that has no upper bound, and ExecuTorch plans its memory ahead. "
        f"State a bound for {size} in forward, with torch._check(size <= limit).",
    )
