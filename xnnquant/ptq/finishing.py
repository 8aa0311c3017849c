"""The end that PTQ and QAT share: torchao's insertion and conversion, and a last look at the result."""

import dataclasses

import torch
from torch import Tensor
from torch.fx import GraphModule
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

from xnnquant.api.results import QuantizedModel
from xnnquant.capture.exporting import Captured
from xnnquant.capture.signature import Flat, Signature
from xnnquant.config.recovery import Recovery
from xnnquant.errors import ConfigError, warn
from xnnquant.graph import attributes
from xnnquant.graph.torch_private import pytree, release_graphs
from xnnquant.planning.annotation import Placement
from xnnquant.planning.decisions import decided_nodes
from xnnquant.program.method import Method
from xnnquant.program.state_file import Fingerprint
from xnnquant.quantizer import XNNPACKQuantizer, apply_plan, automatic_quantizer, snapshot
from xnnquant.report.layer_error import measure_layers, output_sqnr
from xnnquant.report.report import Evidence

POOR_DB = 12.0


def checked_options(quantizer: object, recovery: object) -> tuple[XNNPACKQuantizer, Recovery]:
    if quantizer is not None and not isinstance(quantizer, XNNPACKQuantizer):
        kind = type(quantizer)
        raise ConfigError(
            f"The quantizer must be xnnquant's XNNPACKQuantizer, and this is a {kind.__module__}.{kind.__name__}. "
            "To compose quantizers, use torchao's prepare_pt2e."
        )
    if recovery is not None and not isinstance(recovery, Recovery):
        raise ConfigError(f"recovery={recovery!r} is not a Recovery. Pass one such as Recovery(smooth=False).")
    return snapshot(quantizer) if quantizer else automatic_quantizer(), recovery or Recovery()


class _AlreadyAnnotated(Quantizer):
    def annotate(self, model: GraphModule) -> GraphModule:
        return model

    def validate(self, model: GraphModule) -> None:
        pass


def insert_fake_quants(graph: GraphModule, placement: Placement, recovery: Recovery) -> GraphModule:
    apply_plan(graph, placement, check_ranges=recovery.check_ranges is not False, is_plugin=False)
    return _taken_back(prepare_pt2e(graph, _AlreadyAnnotated()))


def _taken_back(graph: GraphModule) -> GraphModule:
    """A copy of torchao's result sheds its overrides of train() and eval(), which only raise."""
    release_graphs()
    return attributes.copy_graph(graph)


def flat_outputs(graph: GraphModule, signature: Signature, inputs: Flat) -> list[Tensor]:
    """What the graph gives from its initial state."""
    runnable = attributes.copy_graph(graph) if attributes.mutated_paths(graph) else graph
    return pytree.tree_leaves(signature.call(runnable, inputs))


def convert_graph(observed: GraphModule) -> GraphModule:
    with torch.no_grad():
        converted = _taken_back(convert_pt2e(observed))
    for node in converted.graph.find_nodes(op="get_attr"):
        tensor = attributes.fetch(converted, node.target)
        if isinstance(tensor, Tensor) and tensor.is_floating_point():  # it may be the caller's, who may train on
            attributes.store(converted, node.target, tensor.detach().clone())
    return converted


def finish(
    converted: GraphModule,
    captured: Captured,
    quantizer: XNNPACKQuantizer,
    recovery: Recovery,
    evidence: Evidence,
    fingerprint: Fingerprint,
) -> QuantizedModel:
    """`captured.graph` is the float graph that `converted` was made from."""
    signature, samples = captured.signature, evidence.samples
    if not any(decision.scheme for _, decision in decided_nodes(converted)):
        warn("Nothing was quantized, so the program is float. The report gives the reason for each layer.")
    elif recovery.check_ranges is not False and samples:
        sqnr = output_sqnr(*(flat_outputs(graph, signature, samples[0]) for graph in (captured.graph, converted)))
        if not sqnr >= POOR_DB:
            errors = measure_layers(captured.graph, converted, samples[:1])
            worst = ", ".join(map(repr, sorted(errors, key=lambda name: errors[name].own_sqnr)[:3]))
            warn(
                f"The quantized output is poor: {sqnr:.1f} dB against float on a calibration sample. The worst layers "
                f"are {worst}. Print the report, keep those in float with set_module_name(name, None), or use tune."
            )
    evidence = dataclasses.replace(evidence, samples=samples or [captured.example])
    method = Method(converted, captured.graph, signature, captured.example, samples, quantizer.strict)
    return QuantizedModel(method, quantizer, evidence, fingerprint)
