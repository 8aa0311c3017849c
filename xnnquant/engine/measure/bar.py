"""When an output is ruined: a part of it is mostly noise, or too many of the model's decisions are lost.

A model's own answers are not all firm. Its *rivals* are the same model with near ties settled otherwise, and with
other random numbers. What they change too is not held against a program.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from xnnquant.engine.measure.decisions import LIKELY, label_decisions, score_pairs
from xnnquant.engine.measure.errors import Decisions, OutputError
from xnnquant.graph.closeness import RUINED_DB, RUINED_SHARE

RIVALS = 4
TIE_NOISE = 1 / 8  # of a tensor's spread, before a rival's choice: half the error at which values count as ruined
KEPT = 0.85  # of the model's decisions. Normally distributed scores of ten classes keep that of the firm ones at 11 dB.
_NOISE_DB = 6.0  # the error is half the signal, which no decision excuses
_FEWEST_DECISIONS = 6  # with fewer, keeping them may be luck
_NEAR_TIE = 0.25  # of the spread of a row's scores: the error at which values count as ruined
# The typical lead of the best class, in spreads. Normally distributed numbers have 1.35 if they are two, 0.67 if they
# are four and 0.4 if they are ten. A trained classifier is well beyond that.
_CLEAR_LEAD, _CLEAR_LEAD_OF_FEW = 0.75, 3.6  # the second is divided by their number
_RARE = 0.05  # of the scores. Where more are high, they may be a picture, of which every value matters.
_SURE = 0.25  # a score this far from `LIKELY` is no near tie
_BEYOND_RIVALS = 1.5  # times their noise, which varies from one to the next
# A program at the bar has twice a rival's noise. So it may miss by twice as much, with some room for chance.
_SHARE_OF_RIVALS, _RIVALS_DISTANCES = 0.6, 3.0
_STANDARD_ERRORS = 4.0
_FAINT = 1e-10  # of an output's power. Such a part may be a small quantity, or what float32 leaves of a zero.
_BEYOND_FLOAT_NOISE = 100.0  # times the power of that noise in a few runs

Rivals = Callable[[], Sequence[OutputError]]  # of the same output. They take long, and are seldom needed.


def ruin(error: OutputError, rivals: Rivals, subsets: Sequence[Sequence[int]] = ()) -> str | None:
    """In words, how this output is ruined: over all its calls, or over one of these subsets of them."""
    if error.fault:
        return f"{error.fault} in {error.name!r}"
    for decisions in error.all_decisions:
        if _are_lost(decisions, rivals):
            return f"{decisions} in {error.name!r}"
    if not error.reading and error.pairs and not error.agreement and all(each.agreement == 1 for each in rivals()):
        return f"no label in common with the model in {error.name!r}"
    if error.scores and _sure_scores_are_lost(error) and not error.form.is_random:
        return f"{error.scores} in {error.name!r}"
    if _is_flat_and_within_a_level(error):
        return None
    for calls in (error.calls, *subsets):
        some = error.among(set(calls))
        for index, part in enumerate(some.parts):
            if part.sqnr >= RUINED_DB or (part.sqnr >= _NOISE_DB and _keeps_its_decisions(error, index)):
                continue
            if not (error.form.follows_a_choice and _is_from_near_ties(some, index, rivals())):
                return f"{part.sqnr:.1f} dB against the model in {error.name + part.name!r}"
    return None


def _is_flat_and_within_a_level(error: OutputError) -> bool:
    """A picture of a few neighbouring levels has no more signal than its own rounding, which any error tips."""
    if not (error.form.is_rounded and error.reading and error.reading.has_offsets):
        return False
    return all(bool(((expected - actual).abs() <= 1).all()) for expected, actual in error.pairs.values())


def _is_short(count: int, wanted: int) -> bool:
    """Whether it is under the share to keep, by more than the luck of a few near ties."""
    missing = wanted - count
    return missing > 0 and missing - math.sqrt(missing) > (1 - KEPT) * wanted


def _surplus(decisions: Decisions) -> int:
    return decisions.found + decisions.added - decisions.wanted


def _are_lost(decisions: Decisions, rivals: Rivals) -> bool:
    has_too_few = _is_short(decisions.found, decisions.wanted)
    has_too_many = _is_short(decisions.wanted, decisions.wanted + _surplus(decisions))
    if not has_too_few and not has_too_many:
        return False
    others = [each.among(decisions.calls) for rival in rivals() for each in rival.all_decisions]
    others = [each for each in others if (each.noun, each.wanted) == (decisions.noun, decisions.wanted)]
    if len(others) < 2:
        return True
    allowed = decisions.wanted + max(0, *map(_surplus, others))
    if _is_short(allowed, decisions.wanted + _surplus(decisions)):
        return True
    # Where hardly any is firm, a program must still do about as well as the rivals, and miss by as little.
    typical = sum(each.found for each in others) / len(others)
    if decisions.found + 2 * math.sqrt(typical) < _SHARE_OF_RIVALS * typical:
        return True
    if decisions.distance > _RIVALS_DISTANCES * max(each.distance for each in others) > 0:
        return True
    # Some seem firm by luck. One rival, which has no say in that, shows how many of them a sound program finds.
    control, *voters = others
    is_firm = torch.stack([each.is_found for each in voters]).all(0)
    expected = int(control.is_found[is_firm].sum())
    luck = math.sqrt(2 * (int(is_firm.sum()) - expected))
    return _is_short(int(decisions.is_found[is_firm].sum() + luck), expected)


def _sure_scores_are_lost(error: OutputError) -> bool:
    """A few high scores are lost in the SQNR of many low ones."""
    if not error.reading:
        return False
    sure = found = 0
    for expected, actual in score_pairs(error.reading, error.pairs).values():
        is_sure = expected > LIKELY + _SURE
        sure += int(is_sure.sum())
        found += int((actual[is_sure] > LIKELY).sum())
    return _is_short(found, sure)


def _keeps_its_decisions(error: OutputError, part: int) -> bool:
    """Whether this part is scores, and an app that reads them decides as it would with the model's."""
    if not error.reading or error.form.rows:
        return False
    if len(error.reading.parts) == 1 and _keeps_its_classes(error):
        return True
    scores = error.scores
    if not scores or not error.reading.parts[part].are_scores:
        return False
    count = sum(error.reading.split(expected)[part].numel() for expected, _ in error.pairs.values())
    is_same = scores.found >= KEPT * scores.wanted and scores.added <= (1 - KEPT) * scores.wanted
    return is_same and scores.wanted < _RARE * count


def _keeps_its_classes(error: OutputError) -> bool:
    classes, leads, all_spreads = {}, [], []
    for call, pair in error.pairs.items():
        if not pair[0].is_floating_point() or not pair[0].dim() or _class_scores(pair[0]).shape[1] < 2:
            return False
        expected, actual = map(_class_scores, pair)
        finite = expected.where(~error.reading.is_set(expected), torch.nan) if error.reading else expected
        if ((finite.square().nansum(1) - 1).abs() < 1e-3).all():  # embeddings, of which every value matters
            return False
        spreads = (finite - finite.nanmean(1, keepdim=True)).square().nanmean(1).sqrt()
        best, chosen = expected.argmax(1), actual.argmax(1)
        margins = expected.amax(1) - expected.gather(1, chosen[:, None])[:, 0]
        classes[call] = best, best.where(margins <= _NEAR_TIE * spreads, chosen)
        leads.append(-expected.topk(2).values.diff()[:, 0])
        all_spreads.append(spreads)
    clear_lead = max(_CLEAR_LEAD, _CLEAR_LEAD_OF_FEW / expected.shape[1])
    if torch.cat(leads).nanmedian() < clear_lead * torch.cat(all_spreads).square().nanmean().sqrt():
        return False
    decisions = label_decisions(classes)
    wrong = sum(int((best != chosen).sum()) for best, chosen in classes.values())
    return decisions.wanted >= _FEWEST_DECISIONS and not _is_short(decisions.wanted - wrong, decisions.wanted)


def _class_scores(output: Tensor) -> Tensor:
    """[decisions, classes]. A map has its classes first, and a sequence has them last."""
    by_position = output.movedim(1, -1) if output.dim() > 3 else output
    return by_position.reshape(-1, by_position.shape[-1])


def _is_from_near_ties(error: OutputError, part: int, rivals: Sequence[OutputError]) -> bool:
    """Whether a part that follows a choice is sound where that choice is firm."""
    others = [each for each in rivals if each.pairs.keys() >= error.pairs.keys()]
    reading = error.reading
    if error.form.rows or not reading or len(others) < 2:
        return False
    control, *voters = others
    firm = {
        call: torch.stack([each.pairs[call][1] == expected for each in voters]).all(0)
        for call, (expected, _) in error.pairs.items()
    }

    def totals(side: OutputError, only_firm: bool) -> list[float]:
        found = [reading.powers(*side.pairs[call], firm[call] if only_firm else None) for call in firm]
        return torch.stack(found)[:, part].sum(0).tolist()

    has_firm_values = totals(error, True)[0] > 0
    signal, noise = totals(error, has_firm_values)
    return noise <= RUINED_SHARE * signal + _BEYOND_RIVALS * totals(control, has_firm_values)[1]


def without_own_noise(error: OutputError, rivals: Sequence[OutputError]) -> OutputError | None:
    """The error of a random output, less what the model differs from itself. None if that hides all of its signal.

    A program draws other random numbers. Its error is then known only as well as two such distances can be told apart.
    """
    others = [each for each in rivals if each.powers.keys() >= error.powers.keys()]
    if not error.powers or len(others) < 2:
        return error
    signal, noise = torch.stack(list(error.powers.values())).unbind(2)  # [calls, parts]
    own = torch.stack([torch.stack([each.powers[call][:, 1] for call in error.powers]) for each in others])
    uncertainty = _STANDARD_ERRORS * (2 * own.var(0).sum(0)).sqrt()
    own_noise = own.mean(0).sum(0)
    steady_signal = signal.sum(0) - own_noise / 2
    excess = (noise.sum(0) - own_noise).abs()
    if (steady_signal <= uncertainty).all() and (excess <= 2 * uncertainty).all():
        return None
    # What cannot be shown to be an error is not counted as one, but neither is more accuracy claimed than can be shown.
    unseen = uncertainty.minimum(RUINED_SHARE * steady_signal.clamp(min=0) / 2)
    total = (excess - uncertainty).maximum(unseen)
    shares = signal / signal.sum(0).clamp(min=1e-300)
    powers = torch.stack([shares * steady_signal.maximum(uncertainty), shares * total], 2)
    return replace(error, powers=dict(zip(error.powers, powers, strict=True)))


def has_a_faint_ruined_part(error: OutputError) -> bool:
    signals = [float(part.powers[:, 0].sum()) for part in error.parts]
    pairs = zip(error.parts, signals, strict=True)
    return any(part.sqnr < RUINED_DB and signal < _FAINT * sum(signals) for part, signal in pairs)


def without_float_noise(error: OutputError, repeats: Sequence[OutputError]) -> OutputError:
    """With no error in the parts that are only float32's noise, on both sides.

    The `repeats` are runs of the float graph that differ in their last bits. They are compared with each other, since
    their distance from the model could be a fault of that graph.
    """
    repeats = [each for each in repeats if each.pairs.keys() >= error.pairs.keys()]
    if error.form.rows or not error.reading or len(repeats) < 2:
        return error
    first, *others = repeats
    distances = [
        error.reading.powers(first.pairs[call][1], other.pairs[call][1]) for other in others for call in error.powers
    ]
    own_noise = torch.stack(distances)[:, :, 1].sum(0) / len(others)
    signal, noise = torch.stack(list(error.powers.values())).sum(0).unbind(1)
    is_faint = signal < _FAINT * signal.sum()
    is_noise = is_faint & (own_noise > RUINED_SHARE * signal) & (noise < _BEYOND_FLOAT_NOISE * own_noise)
    kept = torch.stack([torch.ones_like(is_noise), ~is_noise], 1)
    return replace(error, powers={call: powers * kept for call, powers in error.powers.items()})
