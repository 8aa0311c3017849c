"""Keep in float the sums whose outliers leave few steps for ordinary values, as in a transformer's residual stream."""

from torch.fx import GraphModule, Node

from xnnquant.algorithms.noise import activation_error
from xnnquant.algorithms.technique import Channels, Statistics
from xnnquant.calibration.gains import Gain
from xnnquant.config.recovery import Recovery
from xnnquant.graph import marks
from xnnquant.graph.nodes import aten, calls_to, shape
from xnnquant.planning.decisions import scheme_of
from xnnquant.planning.planner import fused_chain, plan, read_whole_by_layers, runs_static

_LEAST_DB = 33.0  # a Gaussian tensor gets about 38


def _candidates(module: GraphModule) -> list[Node]:
    """Only where float goes on afterwards: a layer that reads the result would quantize it anyway."""
    sums, quantized_anyway = calls_to(module, aten.add.Tensor, aten.sub.Tensor), read_whole_by_layers(module)
    return [node for node in sums if runs_static(node) and fused_chain(node)[-1] not in quantized_anyway]


def wants(module: GraphModule, recovery: Recovery) -> list[Channels]:
    sums = _candidates(module) if recovery.check_ranges is not False else []
    return [Channels(fused_chain(node)[-1], -1) for node in sums if isinstance(shape(node)[-1], int)]


def apply(module: GraphModule, statistics: Statistics, recovery: Recovery) -> list[Gain]:
    reasons = {}
    for node in _candidates(module) if recovery.check_ranges is not False else ():
        found, scheme = statistics.channels.get((fused_chain(node)[-1], -1)), scheme_of(node)
        if found and scheme:
            signal, noise = found.rows.square().sum(1), activation_error(found, scheme).square().sum(1)
            typical = 10 * (signal / noise)[signal > 0].log10().median()
            if typical < _LEAST_DB:
                reasons[node] = f"outliers would leave a typical value only {typical:.0f} dB"
    for node, reason in reasons.items():
        node.meta[marks.KEEP_FLOAT] = reason
    if reasons:
        plan(module, all_embeddings=True)
    return []
