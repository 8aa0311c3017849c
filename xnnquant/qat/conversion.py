"""From the deployed graph and the fake quantizers that have trained to a method of the program."""

from collections.abc import Iterable

from torch.fx import GraphModule

from xnnquant import pipeline
from xnnquant.config.settings import Settings
from xnnquant.errors import warn
from xnnquant.graph import attributes, marks
from xnnquant.graph.constants import evaluate
from xnnquant.observers.fake_quant import ActivationFakeQuant, FakeQuant, PassThroughFakeQuant
from xnnquant.program.method import Method
from xnnquant.qat.deployed import Deployed, plain_torch


def converted(deployed: Deployed, trained: Iterable[FakeQuant], settings: Settings) -> Method:
    """`deployed` is used up."""
    by_name = {each.name: each for each in trained}
    with plain_torch():
        for fake_quant in deployed.placement.fake_quants():
            if fake_quant.name in by_name:
                fake_quant.load_state_dict(by_name[fake_quant.name].state_dict())
        of_constants = _measure_constants(deployed)
        in_float = deployed.captured.copy()  # for verification and the report
        observed = pipeline.observe(settings, deployed.captured.graph, deployed.placement).eval()
        _calibrate_eval_only_ranges(observed, deployed, of_constants)
        return Method(pipeline.convert(observed), in_float)


def _measure_constants(deployed: Deployed) -> set[FakeQuant]:
    """A constant that a rewrite made, as for a number in the model's code, is no tensor in training."""
    found = set[FakeQuant]()
    for (source, _), fake_quant in deployed.placement.edges.items():
        if isinstance(fake_quant, ActivationFakeQuant) and marks.is_constant(source):
            found.add(fake_quant)
            if not fake_quant.has_data:
                fake_quant.enable_observer()
                fake_quant.eval()(evaluate(deployed.captured.graph, source))
    return found


def _calibrate_eval_only_ranges(observed: GraphModule, deployed: Deployed, of_constants: set[FakeQuant]) -> None:
    """Training never reaches a branch that only eval mode runs, so the example inputs give it its ranges."""
    fake_quants = [
        each
        for each in deployed.placement.fake_quants()
        if isinstance(each, ActivationFakeQuant) and not isinstance(each, PassThroughFakeQuant)
    ]
    unseen = [fake_quant.name for fake_quant in fake_quants if not fake_quant.has_data]
    if 0 < len(unseen) < len(fake_quants) - len(of_constants):
        warn(
            f"Training never reached {', '.join(map(repr, unseen[:3]))}{', ...' * (len(unseen) > 3)}, so the example "
            "inputs alone set those ranges. Before converting, call the model in eval mode on some real samples."
        )
        for fake_quant in fake_quants:
            fake_quant.enable_observer(not fake_quant.has_data)
        deployed.captured.signature.call(attributes.runnable_copy(observed), deployed.captured.example)
