"""The private names of torch and torchao that xnnquant relies on. A test fails when one moves."""

from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._export.utils import _is_cia_op, _is_preservable_cia_op
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.ao.quantization.fx.utils import assert_and_get_unique_device
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree
from torch.utils._sympy.value_ranges import ValueRanges
from torchao.quantization.pt2e.export_utils import _EXPORTED_TRAINING_ATTR as TRAINING_FLAG
from torchao.utils import _assert_and_get_unique_device

__all__ = ["TRAINING_FLAG", "FakeTensorMode", "HigherOrderOperator", "OpOverload", "OpOverloadPacket", "pytree"]

# The submodule through which an exported module checks its inputs.
GUARDS = "_guards_fn"

_NO_BOUND = 1 << 48  # export limits a mask's count by the largest int64 if its size varies, and a stride divides that


def schema(target: Any) -> Any:
    """An operator's schema, or None for a plain function."""
    return getattr(target, "_schema", None)


def is_functional(target: OpOverload) -> bool:
    """Whether torch leaves this operator as it is, when it makes a graph functional and decomposes nothing else."""
    if target is torch.ops.aten.sym_size.int:
        return True
    return _is_preservable_cia_op(target) or not (_is_cia_op(target) or target._schema.is_mutable)


def call_on_fakes(mode: FakeTensorMode, target: Any, args: Any, kwargs: Any) -> Any:
    """As export does. Without Python's dispatcher, a kernel in C++ may fix a variable size at the example's."""
    with mode, enable_python_dispatcher(), torch.no_grad():
        return target(*args, **kwargs)


def trace_on_fakes(mode: FakeTensorMode, function: Any, fakes: list[Any]) -> torch.fx.Graph:
    """With the operators that export would record, and with the symbols that the fakes have."""
    with mode, enable_python_dispatcher(), torch.no_grad():
        return make_fx(function, pre_dispatch=True)(*fakes).graph


def shares_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def release_graphs() -> None:
    """torchao caches the device of each graph that it prepares or converts, which keeps its weights alive for good."""
    _assert_and_get_unique_device.cache_clear()
    assert_and_get_unique_device.cache_clear()


def erased_nodes(graph: torch.fx.Graph, targets: tuple[Any, ...]) -> dict[torch.fx.Node, torch.fx.Node]:
    """The calls that were erased from this very graph, each with the nearest node before it that is still there."""
    found = {}
    for node in graph._graph_namespace._obj_to_name:
        if isinstance(node, torch.fx.Node) and node._erased and node.target in targets:
            found[node] = node.prev
            while found[node]._erased:
                found[node] = found[node].prev
    return found


def running_ddp() -> DistributedDataParallel | None:
    """The DistributedDataParallel whose forward is running now, if any."""
    return DistributedDataParallel._get_active_ddp_module()


def may_be_joining(ddp: DistributedDataParallel) -> bool:
    """True from the first `join()` on, since leaving it resets nothing."""
    return ddp._join_config.enable


def call_structure(graph: torch.fx.Graph) -> Any:
    """An exported graph's `orig_args`, `in_spec` and `out_spec`, or None for any other graph."""
    return getattr(graph._codegen, "pytree_info", None)


def copy_call_structure(source: torch.fx.Graph, target: torch.fx.Graph) -> None:
    target.set_codegen(source._codegen)


def size_range(size: Any, expression: Any) -> tuple[int, int | None]:
    """The least and, if it has one, the greatest value of an expression in `size`'s symbols."""
    bounds = size.node.shape_env.bound_sympy(expression)
    least = int(bounds.lower) if bounds.lower.is_Integer else 0
    has_a_bound = bounds.upper.is_Integer and bounds.upper < _NO_BOUND
    return least, int(bounds.upper) if has_a_bound else None


def set_size_range(size: Any, most: int | None) -> None:
    """Let a size that the data decides be anything from zero to `most`, whatever its operator has claimed."""
    if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
        shape_env: Any = size.node.shape_env
        ranges = shape_env.var_to_range
        upper = ranges[size.node.expr].upper
        ranges[size.node.expr] = ValueRanges(0, upper if most is None else min(upper, most))


def new_variable_size(mode: FakeTensorMode, example: int) -> torch.SymInt:
    """A size that is tied to no other. Export knows its example, as it does for an input's."""
    shape_env: Any = mode.shape_env
    source = ConstantSource(f"variable_size_{len(shape_env.var_to_range)}")
    example = max(example, 2)  # 0 and 1 would stay fixed
    symbol = shape_env.create_symbol(example, source, DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=example, source=source)


def assume(condition: Any) -> None:
    """Tell export a fact about a size that depends on the data. It is checked when the graph runs."""
    torch._check(condition)


def onednn_linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


def onednn_conv_weight(weight: torch.Tensor, options: tuple[Any, ...], sizes: torch.Size) -> torch.Tensor:
    """In the layout that suits an input of these sizes. The options are the padding, stride, dilation and groups."""
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *options, list(sizes))


def onednn_conv(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, options: tuple[Any, ...]
) -> torch.Tensor:
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._convolution_pointwise(input, weight, bias, *options, "none", [], "")


def has_fast_bfloat16() -> bool:
    """Whether this processor multiplies bfloat16 itself. Emulation is slower than float32."""
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
