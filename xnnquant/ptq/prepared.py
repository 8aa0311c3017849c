"""Post-training quantization: a module that calibrates when it is called, and its conversion."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from xnnquant.api.results import QuantizedModel
from xnnquant.capture import samples as calibration
from xnnquant.capture.exporting import Captured
from xnnquant.capture.signature import Flat
from xnnquant.config.recovery import Recovery
from xnnquant.errors import CalibrationError, summary
from xnnquant.graph import attributes
from xnnquant.graph.editing import tidy
from xnnquant.graph.torch_private import pytree
from xnnquant.planning.annotation import place_fake_quants
from xnnquant.program.state_file import fingerprint_of
from xnnquant.ptq import finishing
from xnnquant.quantizer import XNNPACKQuantizer, decide
from xnnquant.recovery import equalization, outliers, smoothing, statistics, weights
from xnnquant.recovery.gains import Gain
from xnnquant.report.layer_error import output_sqnr
from xnnquant.report.report import Evidence
from xnnquant.rewrites import rewrite

_ANALYSIS_SAMPLES = 4
_UNCHANGED_DB = 45.0
_EQUALIZATION_THRESHOLD = 1e-2  # finer changes vanish in the rounding


class PreparedModel(nn.Module):
    """Call it on real samples, as you would the model, and then pass it to `convert`."""

    def __init__(
        self,
        captured: Captured,
        quantizer: XNNPACKQuantizer,
        recovery: Recovery,
        kept: Sequence[Flat] = (),
        *,
        absorbs: bool = False,
    ) -> None:
        """`captured` has been through `select`. `kept` is the data for the steps that read it before calibration."""
        super().__init__()
        self._quantizer, self._recovery, self._fingerprint = quantizer, recovery, fingerprint_of(captured.graph)
        self._masks = calibration.additive_masks(captured.graph)
        self._samples: list[Flat] = []
        self._notes: list[str] = []
        graph = captured.graph
        rewrite(graph, trainable=False)
        decide(quantizer, graph, all_embeddings=True)
        self._gains = _recover(
            captured, recovery if absorbs else dataclasses.replace(recovery, correct_bias=False), kept
        )
        self._float = captured.copy()
        self.observed = finishing.insert_fake_quants(graph, place_fake_quants(graph, train_all=False), recovery)
        weights.insert_taps(self.observed, recovery)
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        signature = self._float.signature
        return self._calibrate(
            calibration.check_sample(signature, signature.flatten(args, kwargs, CalibrationError), self._masks)
        )

    def _calibrate(self, sample: Flat) -> Any:
        with _blaming_the_sample():
            outputs = self._float.signature.call(self.observed, sample)
        if len(self._samples) < _ANALYSIS_SAMPLES:
            self._samples.append(sample)
        return outputs

    def _convert(self, cache: weights.RoundingCache | None = None) -> QuantizedModel:
        observed = attributes.copy_graph(self.observed)
        for path in attributes.mutated_paths(observed):  # calibration has changed them
            attributes.store(observed, path, attributes.fetch(self._float.graph, path).clone())
        gains = self._gains + weights.refine_weights(observed, self._recovery, cache)
        evidence = Evidence(self._float.graph, list(self._samples), gains, list(self._notes))
        converted = finishing.convert_graph(observed)
        return finishing.finish(converted, self._float, self._quantizer, self._recovery, evidence, self._fingerprint)


def calibrated(
    captured: Captured, quantizer: XNNPACKQuantizer, recovery: Recovery, kept: Sequence[Flat], samples: Iterable[Flat]
) -> PreparedModel:
    """`samples` starts with `kept`. Biases that were absorbed for those must suit all the others too."""
    spare, stream = captured.copy(), iter(samples)
    models = [PreparedModel(captured, quantizer, recovery, kept, absorbs=True)]
    for sample in itertools.islice(stream, len(kept)):
        models[0]._calibrate(sample)
    is_unproven = any(smoothing.ABSORPTION in gain.technique for gain in models[0]._gains)
    for sample in stream:
        if is_unproven:  # the stream cannot be read again, so a model without absorption sees it too
            models.append(PreparedModel(spare, quantizer, recovery, kept))
            is_unproven = False
            for earlier in kept:
                models[1]._calibrate(earlier)
        outputs = [pytree.tree_leaves(model._calibrate(sample)) for model in models]
        if len(models) > 1 and output_sqnr(outputs[1], outputs[0]) < _UNCHANGED_DB:
            del models[0]
    return models[0]


@contextlib.contextmanager
def _blaming_the_sample() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError) as error:
        raise CalibrationError(f"The model fails on a calibration sample. {summary(error)}") from error


@torch.no_grad()
def _recover(captured: Captured, recovery: Recovery, kept: Sequence[Flat]) -> list[Gain]:
    """The techniques that change the float graph, and so come before any range is observed."""
    graph, gains = captured.graph, []
    if recovery.equalize is not False:
        groups = (equalization.equalizable_groups if recovery.equalize else equalization.groups_in_need)(graph)
        gains += equalization.equalize_groups(graph, groups, _EQUALIZATION_THRESHOLD)
    checks, smooths = (bool(kept) and switch is not False for switch in (recovery.check_ranges, recovery.smooth))
    if checks or smooths:
        wanted = [
            *(outliers.wanted_statistics(graph) if checks else ()),
            *(smoothing.wanted_statistics(graph) if smooths else ()),
        ]
        with _blaming_the_sample():
            seen = statistics.gather(graph, kept, wanted)
        if checks:
            outliers.keep_outliers_in_float(graph, seen)
        if smooths:
            gains += smoothing.smooth(graph, seen, recovery)
    tidy(graph)
    return gains
