"""The oldest ExecuTorch that loads a program, from what each release has added to its operators and formats.

The tables are the differences between the wheels of 1.4.1, 1.5.1 and 1.6.0. Nothing older was tried.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from packaging.version import Version

from xnnquant.runtime.delegate_graph import datatypes, node_kinds

OLDEST_TRIED = "1.4.1"
_XNNPACK = "XnnpackBackend"


class Need(NamedTuple):
    release: str
    feature: str


_OPERATORS = {
    "llama::gated_delta_rule": "1.5.1",
    "llama::quantized_moe_ffn": "1.5.1",
    "aten::_upsample_bicubic2d_aa": "1.6.0",
    "aten::bucketize": "1.6.0",
    "aten::cummin": "1.6.0",
}
# These two go by positions in `XNodeUnion` and `XNNDatatype` of the delegate's schema.
_DELEGATE_NODES = {48: Need("1.6.0", "tanh GELU in the delegate")}
_DELEGATE_DATATYPES = {14: Need("1.5.1", "bfloat16 in the delegate")}
_SCRATCH = Need("1.6.0", "a delegate's planned scratch memory")
_ACCUMULATING = Need("1.6.0", "aten::index_put_ that accumulates")
_ACCUMULATE = 3  # its position among that operator's arguments


def oldest_runtime(program: Any) -> tuple[str, list[str]]:
    """For a parsed program: that release, and what the program uses that the one before it lacks."""
    needs = {need for plan in program.execution_plan for need in (*_of_steps(plan), *_of_delegates(program, plan))}
    release = max((need.release for need in needs), key=Version, default=OLDEST_TRIED)
    return release, sorted(need.feature for need in needs if need.release == release)


def _of_steps(plan: Any) -> Iterator[Need]:
    for step in (instruction.instr_args for chain in plan.chains for instruction in chain.instructions):
        if getattr(step, "scratch", None):
            yield _SCRATCH
        if not hasattr(step, "op_index"):
            continue
        name = plan.operators[step.op_index].name
        if name in _OPERATORS:
            yield Need(_OPERATORS[name], name)
        if name == "aten::index_put_" and plan.values[step.args[_ACCUMULATE]].val.bool_val:
            yield _ACCUMULATING


def _of_delegates(program: Any, plan: Any) -> Iterator[Need]:
    for delegate in plan.delegates:
        if delegate.id == _XNNPACK:
            content = program.backend_delegate_data[delegate.processed.index].data
            yield from (_DELEGATE_NODES[kind] for kind in node_kinds(content) & _DELEGATE_NODES.keys())
            yield from (_DELEGATE_DATATYPES[kind] for kind in datatypes(content) & _DELEGATE_DATATYPES.keys())
