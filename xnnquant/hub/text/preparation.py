"""The steps that a language model's decoder takes before calibration, with pictures or without."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule
from torchao.quantization.pt2e.quantizer import QuantizationConfig

from xnnquant.annotation import pipeline
from xnnquant.capture.exporting import FORWARD, Captured
from xnnquant.config.settings import Settings
from xnnquant.engine.calibration.dataset import Dataset, Sample
from xnnquant.engine.search import sizes, weight_widths
from xnnquant.engine.search.configs import FOUR_BIT
from xnnquant.engine.search.weight_widths import Probe
from xnnquant.hub import loading
from xnnquant.hub.task import TaskGraph
from xnnquant.hub.text import cached, graphs, notes
from xnnquant.hub.text.experts import make_experts_dense

# Rounding learns how the channels go together, and gains from more text up to about this much. Its time grows with the
# number of weights, so a large model gets less.
_TOKENS_PER_CHANNEL, _WINDOWS_TIMES_WEIGHTS = 28, 3e10
FEWEST_WINDOWS, _FEWEST_FOR_A_LARGE_MODEL, _MOST_WINDOWS = 16, 32, 64
JUDGING, CHOOSING, REPORTED = 3, 6, 6  # further windows, which nothing is fitted to
_WINDOWS_FOR_THE_CACHE = 2
_RANKING_WINDOWS = 16
_RANKING_TOKENS = 64


def rewired(model: Any) -> tuple[Any, notes.Experts | None]:
    """Give the model its state. Returns a copy whose experts are plain linears, which must say what the model did."""
    expected = cached.own_logits(model, loading.probe_tokens(model))
    cached.use_state(model)
    copy = loading.sharing_weights(model)
    experts = make_experts_dense(copy)
    cached.require_same_in_pieces(copy, expected)
    return copy, notes.Experts.of(experts)


def plan(
    decoder: GraphModule,
    settings: Settings,
    max_bytes: int | None,
    beside: Sequence[GraphModule] = (),
    coarsest: QuantizationConfig = FOUR_BIT,
) -> None:
    """Give the decoder its smallest precisions. Refuses it if it cannot run, or not fit with the graphs `beside`."""
    pipeline.plan(settings, [*beside, decoder])
    weight_widths.start_from(coarsest, FORWARD, decoder)
    pipeline.decide(settings, decoder)
    if max_bytes is not None:
        sizes.require_room([*beside, decoder], max_bytes)


def decoder_graph(planned: Captured, dataset: Dataset) -> TaskGraph:
    return TaskGraph(planned, graphs.keep_last_logits, dataset.only(FORWARD).fitted[:_WINDOWS_FOR_THE_CACHE])


def probes(dataset: Dataset, shorten: Callable[[Sample, int], Sample]) -> dict[str, Probe]:
    """To rank the decoder's layers by. `shorten` cuts a sample to so many tokens that count for the KL."""
    short = [shorten(each, _RANKING_TOKENS) for each in dataset.only(FORWARD).fitted[:_RANKING_WINDOWS]]
    return {FORWARD: Probe(short, tokens=min(short[0].inputs[0].numel(), _RANKING_TOKENS))}


def window_count(model: Any) -> int:
    """How many to fit to."""
    wanted = math.ceil(_TOKENS_PER_CHANNEL * model.get_input_embeddings().embedding_dim / graphs.LONGEST_CHUNK)
    affordable = int(_WINDOWS_TIMES_WEIGHTS / sum(each.numel() for each in model.parameters()))
    return min(max(wanted, FEWEST_WINDOWS), max(affordable, _FEWEST_FOR_A_LARGE_MODEL), _MOST_WINDOWS)
