"""Whether a change that helps on the samples does harm on shifted copies of them."""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import GraphModule

from xnnquant.engine.calibration.dataset import Dataset, Sample
from xnnquant.engine.calibration.judge import Graphs, Judge, Score
from xnnquant.engine.calibration.sample_counts import enough
from xnnquant.engine.calibration.shifts import MOST_COPIES, Shift, glance_count, shifted, shifts_for
from xnnquant.errors import CalibrationError
from xnnquant.graph.closeness import RUINED_DB

# These are rules of thumb, in round amounts of noise.
_TOLERATED_LOSS_DB = 3.0  # twice the noise
_MARGIN_OF_A_GLANCE_DB = _TOLERATED_LOSS_DB  # one copy may show far less of a loss, so any loss gets a closer look
# In ResNet-18 and Whisper-tiny, one copy lost up to 0.9 dB by chance. So small a loss needs only a second copy.
_MARGIN_OF_TWO_GLANCES_DB = _TOLERATED_LOSS_DB / 2
_AMPLE_DB = 6.0  # a copy that keeps a whole bit more than the samples themselves have is not harmed


class Scored(NamedTuple):
    """Graphs with fake quantizers, and their score on the judging samples."""

    graphs: Graphs
    score: Score


class ShiftJudge:
    """Compares two quantized forms of a model on each shift. A glance settles most, and more copies confirm a loss.

    It keeps no graph, since an old one would hold a second set of weights in memory.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._made: dict[tuple[str, Shift, range], _Copies] = {}

    def harmed_samples(
        self, in_float: Graphs, before: Scored, after: Scored, *, is_strict: bool = False
    ) -> list[Sample]:
        """The copies of the first shift on which `after` falls far under `before`. It is empty if there is none.

        `in_float` give the model's own answers, when any fake quantizers in them are left out. With `is_strict`, a
        loss counts in full even on copies that `before` ruins too.
        """

        def excess_loss(copies: _Copies) -> float:
            return copies.excess_loss(before, after, is_strict=is_strict)

        for method, graph in in_float.items():
            for shift in shifts_for(graph, self._dataset.only(method)):
                count = glance_count(graph)
                first = excess_loss(self._copies(method, graph, shift, range(count)))
                if first < -_MARGIN_OF_A_GLANCE_DB:
                    continue
                if count == 1 and first < -_MARGIN_OF_TWO_GLANCES_DB:
                    second = excess_loss(self._copies(method, graph, shift, range(1, 2)))
                    if second < -_MARGIN_OF_TWO_GLANCES_DB:
                        continue
                close_look = self._copies(method, graph, shift, range(enough(graph, MOST_COPIES)))
                if excess_loss(close_look) > 0:
                    return close_look.samples
        return []

    def _copies(self, method: str, graph: GraphModule, shift: Shift, places: range) -> "_Copies":
        """Of the samples in these places."""
        key = method, shift, places
        if key not in self._made:
            samples = shifted(graph, self._dataset.only(method), shift, places.stop)
            self._made[key] = _Copies(method, graph, self._dataset, samples[places.start :])
        return self._made[key]


class _Copies:
    """Shifted samples of one method, without those to which the float model has no answer."""

    def __init__(self, method: str, graph: GraphModule, dataset: Dataset, samples: Sequence[Sample]) -> None:
        self._method = method
        self._judge = _judge_of(method, graph, dataset, samples)
        self.samples = list(self._judge.samples[method]) if self._judge else []
        self._scores = weakref.WeakKeyDictionary[GraphModule, Score]()  # one step's result is the next one's start

    def excess_loss(self, before: Scored, after: Scored, *, is_strict: bool) -> float:
        """By how many decibels `after` is worse on these copies than it may be."""
        shifted_after = self._score(after.graphs[self._method])
        if shifted_after is None or shifted_after.sqnr > before.score.sqnr + _AMPLE_DB:
            return -math.inf
        shifted_before = self._score(before.graphs[self._method])
        if shifted_before is None:
            return -math.inf
        tolerated = _TOLERATED_LOSS_DB
        had_little_to_lose = shifted_before.sqnr < RUINED_DB and not is_strict
        beats_samples_without_it = shifted_after.sqnr > before.score.sqnr
        if had_little_to_lose or beats_samples_without_it:  # then the gain counts against the loss
            tolerated += max(after.score.gain_over(before.score), 0)
        return shifted_before.gain_over(shifted_after) - tolerated

    def _score(self, graph: GraphModule) -> Score | None:
        """None if there is no copy, or if rounding takes one out of what the model accepts."""
        if self._judge and graph not in self._scores:
            with contextlib.suppress(CalibrationError):
                self._scores[graph] = self._judge.score({self._method: graph})
        return self._scores.get(graph)


def _judge_of(method: str, graph: GraphModule, dataset: Dataset, samples: Sequence[Sample]) -> Judge | None:
    """On those of the samples that the float model answers. None if there are none, or if it fails on one."""
    if not samples:
        return None
    try:
        # Without fitted samples, it learns how to read the answers from the copies alone.
        judge = Judge({method: graph}, dataclasses.replace(dataset, fitted=(), judging=samples))
    except CalibrationError:
        return None
    answered = judge.answered(method)
    if len(answered) < len(judge.samples[method]):
        return _judge_of(method, graph, dataset, answered)
    return judge
