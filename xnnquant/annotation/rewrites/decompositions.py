"""Operators without a kernel in the runtime, as formulas in those that have one.

Each formula takes its operator's arguments in the schema's order, and returns None for a call that it cannot write.
Such a call stays, and `runtime/kernel_check.py` refuses it.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.rewrites import formulas
from xnnquant.graph import marks
from xnnquant.graph.editing import Builder, bypass, editable_calls
from xnnquant.graph.inlining import emit_formula
from xnnquant.graph.nodes import arguments, aten, calls, is_tensor, operator_name, tensor_inputs, value

_WITH_INT64_INDICES = (aten.gather.default, aten.scatter.src, aten.scatter.value, aten.scatter_add.default)


def _overloads(name: str, *overloads: str) -> list[Any]:
    return [getattr(getattr(aten, name), overload) for overload in overloads]


def _uniform(like: Tensor) -> Tensor:
    return torch.rand(like.shape, device=like.device)


def _normal(like: Tensor) -> Tensor:
    return torch.randn(like.shape, device=like.device)


def _exponential(like: Tensor) -> Tensor:
    """Never zero, as in PyTorch, since a logarithm or a division usually follows."""
    return -_uniform(like).clamp(2.0**-25, 1 - 2.0**-24).log()


def _integers(low: int, high: int, size: list[int], device: Any) -> Tensor | None:
    if not isinstance(high - low, int) or high - low > 1 << 24:  # a uniform float32 has that many values
        return None
    return (torch.rand(size, device=device).double() * (high - low)).long() + low


def _multinomial(weights: Tensor, count: int, has_repeats: bool, _generator: None) -> Tensor:
    """Each class arrives after an exponential time at its weight's rate, and the first to arrive are drawn."""
    if has_repeats:
        weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1)
        return (weights / _exponential(weights)).argmax(-1)
    return (weights / _exponential(weights)).topk(count).indices


_DRAWS: dict[Any, Callable[..., Any]] = {
    aten.rand_like.default: lambda x, *_: _uniform(x),
    aten.randn_like.default: lambda x, *_: _normal(x),
    aten.uniform.default: lambda x, low, high, _: _uniform(x) * (high - low) + low,
    aten.normal_functional.default: lambda x, mean, std, _: _normal(x) * std + mean,
    **dict.fromkeys(
        _overloads("normal", "Tensor_float", "float_Tensor", "Tensor_Tensor"),
        lambda mean, std, _: _normal(mean + std) * std + mean,
    ),
    aten.normal.float_float: lambda mean, std, size, _, *made: torch.randn(size, device=made[2]) * std + mean,
    aten.exponential.default: lambda x, rate, _: _exponential(x) / rate,
    aten.bernoulli.default: lambda chances, _: _uniform(chances) < chances,
    aten.bernoulli.p: lambda x, chance, _: _uniform(x) < chance,
    aten.multinomial.default: _multinomial,
    aten.randint.default: lambda high, size, *made: _integers(0, high, size, made[2]),
    aten.randint.low: lambda low, high, size, *made: _integers(low, high, size, made[2]),
    aten.randint_like.default: lambda x, high, *_: _integers(0, high, x.shape, x.device),
    aten.randint_like.low_dtype: lambda x, low, high, *_: _integers(low, high, x.shape, x.device),
    aten.randperm.default: lambda count, *made: torch.rand(count, device=made[2]).topk(count).indices,
}

_FORMULAS: dict[Any, Callable[..., Any]] = {
    # Elementwise
    **dict.fromkeys((aten.exp2.default, aten.special_exp2.default), lambda x: 2.0**x),
    **dict.fromkeys((aten.erfc.default, aten.special_erfc.default), formulas.erfc),
    **dict.fromkeys(_overloads("copysign", "Tensor", "Scalar"), formulas.copysign),
    **dict.fromkeys(_overloads("__lshift__", "Tensor", "Scalar"), lambda x, bits: x * 2**bits),
    **dict.fromkeys(_overloads("__rshift__", "Tensor", "Scalar"), aten.bitwise_right_shift),
    aten.ldexp.Tensor: lambda x, exponent: x.double() * 2.0 ** exponent.double(),
    aten.logaddexp2.default: lambda a, b: torch.logaddexp(a * math.log(2), b * math.log(2)) / math.log(2),
    aten.angle.default: lambda x: torch.where(x != x, x, (x < 0) * math.pi),
    aten.hypot.default: formulas.hypot,
    aten.signbit.default: formulas.signbit,
    aten.fmax.default: lambda a, b: torch.where((a >= b) | (b != b), a, b),
    aten.fmin.default: lambda a, b: torch.where((a <= b) | (b != b), a, b),
    aten.round.decimals: formulas.round_to_decimals,
    aten.rrelu.default: lambda x, low, high, trains, _: None if trains else aten.leaky_relu(x, (low + high) / 2),
    # Along an axis
    aten.cumprod.default: formulas.cumprod,
    aten.logcumsumexp.default: functools.partial(formulas.running, torch.logaddexp),
    aten.cummax.default: formulas.cummax,
    **dict.fromkeys(_overloads("quantile", "default", "scalar"), formulas.quantile),
    **dict.fromkeys(_overloads("searchsorted", "Tensor", "Scalar"), formulas.searchsorted),
    aten.histc.default: formulas.histc,
    aten.dist.default: lambda a, b, order: torch.linalg.vector_norm(a - b, order),
    **dict.fromkeys(
        (aten.adaptive_max_pool1d.default, aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default),
        formulas.adaptive_max_pool,
    ),
    # Scatters
    aten.scatter_reduce.two: formulas.scatter_reduce,
    aten.index_reduce.default: formulas.index_reduce,
    aten.scatter.reduce: lambda x, dim, index, source, how: x.scatter_add(dim, index, source) if how == "add" else None,
    aten.put.default: lambda x, index, source, adds: (
        x.flatten().index_put((index.flatten(),), source.flatten(), adds).reshape(x.shape)
    ),
    aten.diagonal_scatter.default: formulas.diagonal_scatter,
    # Matrices
    aten.addmv.default: lambda x, a, b, beta, alpha: (a @ b) * alpha + (x * beta if beta else 0),
    aten.addbmm.default: lambda x, a, b, beta, alpha: (a @ b).sum(0) * alpha + (x * beta if beta else 0),
    aten.bilinear.default: formulas.bilinear,
    aten.linalg_solve.default: formulas.solve,
    **dict.fromkeys((aten.inverse.default, aten.linalg_inv.default), formulas.inverse),
    **dict.fromkeys((aten.det.default, aten.linalg_det.default), formulas.determinant),
    **_DRAWS,
}


def decompose_missing_operators(module: GraphModule) -> None:
    for node in editable_calls(module, *_FORMULAS):
        is_real = not any(value(source).is_complex() for source in tensor_inputs(node))
        if is_real and not marks.is_constant(node) and arguments(node).get("generator") is None:
            _decompose(module, node)
    module.graph.eliminate_dead_code()
    for node in editable_calls(module, *_WITH_INT64_INDICES):
        index = arguments(node)["index"]
        if value(index).dtype != torch.int64:
            node.update_arg(2, Builder(module, node)(aten.to.dtype, index, torch.int64))


def _decompose(module: GraphModule, node: Node) -> None:
    emit = Builder(module, node)
    emit.leave_module()
    emit.keep_float32(f"it is a step of {operator_name(node.target)}, which the runtime lacks")
    results = emit_formula(emit, _FORMULAS[node.target], list(arguments(node).values()))
    if results is None:
        return
    if is_tensor(node):
        dtype = value(node).dtype
        emit.replace(results if value(results).dtype == dtype else emit(aten.to.dtype, results, dtype))
        return
    for reader in list(node.users):
        if calls(reader, operator.getitem):
            bypass(reader, results[reader.args[1]])
