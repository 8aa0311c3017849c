"""The measure, on each kind of output. A float model with noise before its last steps stands for a program."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.kit import Net, draws, sqnr
from xnnquant.capture.exporting import capture
from xnnquant.deploy.simulation import simulate
from xnnquant.deploy.verification.truth import Answered, Truth, forms_by_method
from xnnquant.deploy.verification.verdict import verdict_on
from xnnquant.deploy.verification.yardstick import Yardstick
from xnnquant.runtime.targets import Call

WIDTH = 240


def verdict(head, decibels=40, other_head=None, count=16, batch=1):
    """`head` turns a layer's result, of unit variance, into the outputs. The other side has noise in that result."""
    layer = nn.Linear(64, WIDTH, bias=False)
    nn.init.normal_(layer.weight, std=1 / 8)
    samples = draws(batch, 64, count=count)
    method = capture(Net(lambda m, x: head(m.layer(x)), layer=layer), samples[0], None)
    calls, graphs = [Call("forward", list(sample)) for sample in samples], {"forward": method.graph}
    truth = Truth([], scored=Answered(calls, simulate(graphs, calls)), unseen=count, basis="validation")
    with torch.no_grad():
        noisy = [layer(x) + torch.randn(batch, WIDTH) * 10 ** (-decibels / 20) for (x,) in samples]
    results = [torch.utils._pytree.tree_leaves((other_head or head)(each)) for each in noisy]
    yardstick = Yardstick(forms_by_method({"forward": method}), graphs, truth.scored.calls, truth.scored.outputs)
    found = verdict_on(yardstick.errors(results), yardstick, truth)
    return found, truth.scored.outputs, results


def with_outliers(y):
    return y.view(-1, 2, 120) * torch.ones(120).index_fill(0, torch.tensor([7, 50]), 40)


ORDINARY = {
    "logits": lambda y: y,
    "two logits": lambda y: y[:, :2],
    "probabilities": lambda y: (8 * y).softmax(1),
    "probabilities that hardly vary": lambda y: (0.02 * y[:, :10]).softmax(1),
    "their logarithms": lambda y: (0.02 * y[:, :10]).log_softmax(1),
    "several labels": lambda y: (y[:, :12] + torch.linspace(-9, 2, 12)).sigmoid(),
    "logits that a bias rules": lambda y: 0.05 * y[:, :10] + torch.linspace(-4, 4, 10),
    "one of them near zero": lambda y: 0.003 * y[:, :5] + torch.linspace(-1, 1, 5),
    "large ones": lambda y: 0.1 * y[:, :6] + torch.tensor([30, 20, 9, 0.5, -0.9, 25]),
    "channels of all sizes": lambda y: y.view(-1, 12, 4, 5) * torch.logspace(0, 2, 12).view(12, 1, 1),
    "features with a dead channel": lambda y: (
        y.view(-1, 12, 4, 5) * torch.ones(12, 1, 1).index_fill(0, torch.tensor(4), 1e-3)
    ),
    "logarithms for a sequence": lambda y: (0.02 * y.view(-1, 4, 60)).log_softmax(2),
    "features with a dying channel": lambda y: (
        y.view(-1, 4, 6, 10) - torch.tensor([0, 0, 0, 3.0]).view(4, 1, 1)
    ).relu(),
    "hidden states with outliers": with_outliers,
    "joined features": lambda y: torch.cat([y[:, :100], 2 * y[:, 100:]], 1),
    "joined steps": lambda y: torch.cat(y.split(10, 1), 1),
    "a picture": lambda y: (0.5 + 0.2 * y.view(-1, 3, 8, 10)).clamp(0, 1) * 255,
    "the best scores": lambda y: y.topk(5).values,
}


@pytest.mark.parametrize("count", [1, 16])
@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_output_has_its_plain_sqnr(name, count):
    found, expected, actual = verdict(ORDINARY[name], 30, count=count)
    (output,) = found.outputs
    assert output.sqnr == pytest.approx(sqnr(*(torch.cat([each[0] for each in side]) for side in (expected, actual))))
    assert not output.part and not found.ruin


def boxes_and_scores(y, lost=1.0):
    rows = y.view(-1, 10, 24)
    return torch.cat([rows[:, :4].sigmoid() * 640, lost * (2 * rows[:, 4:] - 3).sigmoid()], 1)


def without_a_join(y, lost=1.0):
    return y.view(-1, 40, 6).sigmoid() * torch.tensor([640] * 5 + [lost])


def in_units(y, lost=1.0):
    return y[:, :4] * torch.tensor([3e4, 2e4, 5 * lost, 1e4])


def normalized_boxes(y, lost=1.0):
    levels = [
        torch.cat([each[..., :4].sigmoid(), lost * (each[..., 4:] - 5).sigmoid()], 2)
        for each in y.view(-1, 48, 5).split(24, 1)
    ]
    return torch.cat(levels, 1)


def on_an_offset(y, lost=1.0):
    return lost * y.view(-1, 2, 10, 12) + torch.tensor([290.0, 1013.0]).view(2, 1, 1)


def beside_an_offset(y, lost=1.0):
    return y[:, :2] * torch.tensor([lost, 20]) + torch.tensor([290, 0])


def masked(value):
    return lambda y, lost=1.0: (lost * y).masked_fill(torch.arange(WIDTH) % 7 == 0, value)


def with_an_added_mask(y, lost=1.0):
    return lost * y - 1e4 * (torch.arange(WIDTH) % 7 == 0)


def in_bytes(y, lost=1.0):
    return (128 + 40 * lost * y.view(-1, 3, 8, 10)).clamp(0, 255).to(torch.uint8)


HIDDEN = {
    "boxes and scores": (boxes_and_scores, "[:, 4:10]"),
    "the same without a join": (without_a_join, "[:, :, 5]"),
    "numbers in their units": (in_units, "[:, 2]"),
    "normalized boxes at two levels": (normalized_boxes, "[:, :, 4]"),
    "maps on offsets": (on_an_offset, " around its mean"),
    "one number on an offset": (beside_an_offset, "[:, 0] around its mean"),
    "the least float": (masked(torch.finfo(torch.float32).min), ""),
    "minus infinity": (masked(-torch.inf), ""),
    "minus 100": (masked(-100.0), ""),
    "an added mask": (with_an_added_mask, ""),
    "bytes": (in_bytes, ""),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_what_is_small_beside_something_large_counts(name):
    head, part = HIDDEN[name]
    sound, _, _ = verdict(head, 30)
    assert not sound.ruin and 23 < sound.outputs[0].sqnr < 42
    lost, _, _ = verdict(head, other_head=lambda y: head(y, 0.0))
    assert lost.ruin and lost.outputs[0].part == part and lost.outputs[0].sqnr < 11


def test_scores_are_counted():
    found, expected, actual = verdict(boxes_and_scores, 20)
    wanted, given = (torch.cat([each[0][:, 4:] for each in side]) > 0.5 for side in (expected, actual))
    (output,) = found.outputs
    assert (output.wanted, output.found, output.added) == (
        wanted.sum(),
        (wanted & given).sum(),
        (given & ~wanted).sum(),
    )
    assert 0 < output.added < output.found < output.wanted
    assert str(output).startswith("output[:, 4:10]: ") and f"{output.found} of the model's {output.wanted}" in str(
        output
    )


def test_masked_values_must_match():
    found, _, _ = verdict(masked(-1e9), other_head=lambda y: y)
    assert "0 of the model's 560 masked values found" in found.ruin


def detections(y):
    rows = y.view(-1, 40, 6)
    scores, best = rows[..., 4:].sigmoid().flatten(1).topk(20)
    boxes = (rows[..., :4].sigmoid() * 640).gather(1, (best // 2)[..., None].expand(-1, -1, 4))
    return torch.cat([boxes, scores[..., None], (best % 2).float()[..., None]], 2)


def over_a_threshold(y):
    rows = y.view(-1, 6)
    return (rows[:, :4] * 100)[rows[:, 4] > 0], rows[:, 4][rows[:, 4] > 0]


DECISIONS = {
    "detections": detections,
    "the same, with the rows last": lambda y: detections(y).transpose(1, 2),
    "values and indices": lambda y: tuple(y.topk(30)),
    "indices": lambda y: y.topk(10).indices,
    "an order": lambda y: y[:, :40].argsort(1),
    "rows over a threshold": over_a_threshold,
    "places": lambda y: (y > 1).nonzero(),
    "classes": lambda y: y.view(-1, 10).argmax(1),
    "a rare mask": lambda y: y > 1.6,
    "the same in float": lambda y: (y > 1.6).float(),
    "the same in bytes": lambda y: (y > 1.6).to(torch.uint8) * 255,
    "zeros under a threshold": lambda y: y * (y > 1.5),
    "a code's vector": lambda y: F.embedding(y.view(-1, 24).argmax(1), torch.eye(24)),
}


@pytest.mark.parametrize("name", DECISIONS)
def test_near_ties_are_no_ruin_and_noise_is(name):
    assert not verdict(DECISIONS[name], 25)[0].ruin
    assert verdict(DECISIONS[name], -6)[0].ruin


@pytest.mark.parametrize("spread", [0.1, 0.3], ids=["two levels", "a few levels"])
def test_a_flat_picture_may_be_off_by_one_level_and_no_more(spread):
    def flat(level):
        return lambda y: (level + spread * y.view(-1, 3, 8, 10)).to(torch.uint8)

    assert not verdict(flat(128), other_head=flat(128.4))[0].ruin
    assert verdict(flat(128), other_head=flat(130))[0].ruin


def test_rows_are_matched_and_counted():
    found, _, _ = verdict(detections, 35)
    (output,) = found.outputs
    assert output.sqnr > 33 and (output.finds, output.wanted) == ("rows", 320)
    assert 300 < output.found == 320 - output.added < 320


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("detections", lambda y: detections(y) * torch.tensor([1, 1, 1, 1, 0, 1])),
        ("detections", lambda y: detections(y).roll(2, 2)),
        ("an order", lambda y: y[:, :40].argsort(1, descending=True)),
        ("places", lambda y: (y > 0.5).nonzero()),
        ("places", lambda y: (y > 1.5).nonzero()),
        ("a rare mask", lambda y: y > 1e6),
        ("a rare mask", lambda y: y > 0.5),
    ],
)
def test_a_fault_after_the_choice_is_a_ruin(name, wrong):
    assert verdict(DECISIONS[name], other_head=wrong)[0].ruin


def test_rows_that_are_all_tied_may_change_places():
    def head(y):
        boxes = y.view(-1, 60, 4) * 100
        best = (1 + 1e-6 * y[:, :60]).topk(10)
        return boxes.gather(1, best.indices[..., None].expand(-1, -1, 4)), best.values

    def other_head(y):
        return y.view(-1, 60, 4)[:, :10] * 100, torch.ones(1, 10)

    found, _, _ = verdict(head, other_head=other_head)
    assert found.outputs[0].found < 60 and not found.ruin


def test_no_rows_on_either_side_prove_nothing():
    assert "no output could be compared" in verdict(lambda y: y[y > 100])[0].ruin


@pytest.mark.parametrize(("decibels", "is_ruined"), [(4, False), (-3, True)])
def test_class_scores_are_judged_by_their_decisions_too(decibels, is_ruined):
    def confident(y):
        return y[:, :20] + 8 * torch.eye(20)

    found, _, _ = verdict(confident, decibels, batch=20, count=4)
    assert found.outputs[0].sqnr < 12 and bool(found.ruin) == is_ruined
    assert verdict(lambda y: y, 8, count=64)[0].ruin  # without a clear winner, the same noise changes them


@pytest.mark.parametrize("width", [2, 4, 10])
def test_values_that_only_keep_their_order_are_ruined(width):
    def head(y):
        return y.view(-1, width, 4, 6)[:1]

    assert verdict(head, other_head=lambda y: 0.7 * head(y), batch=width)[0].ruin


@pytest.mark.parametrize("size", [1e-3, 0.5])
def test_a_random_output_is_judged_beyond_the_models_own_variation(size):
    def head(y):
        return y + size * torch.randn_like(y)

    assert not verdict(head, batch=8)[0].ruin
    assert verdict(head, 3, batch=8)[0].ruin
    assert verdict(head, other_head=lambda y: head(0 * y), batch=8)[0].ruin


def test_an_output_that_is_all_chance_proves_nothing():
    assert "no output could be compared" in verdict(lambda y: y + 100 * torch.randn_like(y))[0].ruin


def few_sure_rows(y):
    """A detector's usual output: a few sure rows, and many that only fill the list."""
    rows = y.view(-1, 48, 5)
    scores, best = (6 * rows[..., 4] - 10).sigmoid().topk(40)
    return torch.cat(
        [(rows[..., :4].sigmoid() * 640).gather(1, best[..., None].expand(-1, -1, 4)), scores[..., None]], 2
    )


def padded_rows(y):
    rows = few_sure_rows(y)
    return rows * (rows[..., 4:] > 0.5)


def without_the_best(rows, value=0.0):
    return rows.masked_fill(rows[..., 4:] > 0.5, value)


def smooth_peak(y):
    return -(torch.arange(360) - 180 - 60 * y[:, :1]).square().div(1e4)


def with_classes(y, shift=0):
    scores, classes = y.view(-1, 3, 80).max(2)
    return torch.stack([100 * y[:, :3], scores, (classes + shift).float()], 2)


def masks(y):
    return y.view(-1, 2, 10, 12) > torch.tensor([0, 1.7]).view(2, 1, 1)


SUBTLE = {
    "the best rows are zeros": (few_sure_rows, lambda y: without_the_best(few_sure_rows(y))),
    "the best rows are NaN": (few_sure_rows, lambda y: without_the_best(few_sure_rows(y), torch.nan)),
    "only the padding is left": (padded_rows, lambda y: 0 * padded_rows(y)),
    "a short ranking is reversed": (lambda y: y.topk(5).indices, lambda y: y.topk(5).indices.flip(1)),
    "a smooth peak is mirrored": (lambda y: smooth_peak(y).argmax(1), lambda y: smooth_peak(-y).argmax(1)),
    "a count is zero": (lambda y: (y > 0).sum(1), lambda y: (y > 1e6).sum(1)),
    "each class is off by one": (with_classes, lambda y: with_classes(y, 1)),
    "one mask is lost": (masks, lambda y: masks(y) & torch.tensor([True, False]).view(2, 1, 1)),
    "one banned class is back": (masked(-torch.inf), lambda y: masked(-torch.inf)(y).index_fill(1, torch.tensor(0), 0)),
    "noise is far too loud": (lambda y: y + 100 * torch.randn_like(y), lambda y: y + 1e4 * torch.randn_like(y)),
}


@pytest.mark.parametrize("name", SUBTLE)
def test_a_fault_in_the_few_values_that_matter_is_a_ruin(name):
    head, wrong = SUBTLE[name]
    assert "noise" in name or not verdict(head, 25)[0].ruin
    ruin = verdict(head, other_head=wrong)[0].ruin
    assert ruin and "no output could be compared" not in ruin


@pytest.mark.parametrize("head", [beside_an_offset, in_units])
def test_four_samples_show_a_small_outputs_parts(head):
    assert verdict(head, other_head=lambda y: head(y, 0.0), count=4)[0].ruin


def test_an_output_without_any_value_is_named():
    found, _, _ = verdict(lambda y: (y, y[y > 100], y * torch.nan))
    assert (found.ruin, found.uncompared) == (None, ["output_1", "output_2"])


@pytest.mark.parametrize("returns_boxes", [False, True])
def test_boxes_that_nms_ranks_by_wrong_scores_are_ruined(returns_boxes):
    nms = pytest.importorskip("torchvision.ops").nms

    def detections(y, sign=1.0):
        rows = y.view(-1, 3)
        corners = rows[:, :2].sigmoid() * 200
        boxes = torch.cat([corners, corners + 60], 1)
        kept = nms(boxes, (sign * rows[:, 2]).sigmoid(), 0.3)
        return boxes[kept] if returns_boxes else kept

    sound, _, _ = verdict(detections, 30)
    wrong, _, _ = verdict(detections, other_head=lambda y: detections(y, -1.0))
    assert wrong.ruin and not sound.ruin


def test_a_faint_part_is_excused_only_if_it_is_float32s_own_noise():
    def with_a_trace_gas(y, lost=1.0):
        return torch.cat([300 * y[:, :3], lost * 1e-9 * y[:, 3:4]], 1)

    def with_a_zero(y, factor=3.0, error=0.0):
        first, second = y[:, 3:30], y[:, 30:57]
        zero = (factor * first + factor * second) / factor - first - second
        return torch.cat([300 * y[:, :3], zero + error], 1)

    assert verdict(with_a_trace_gas, other_head=lambda y: with_a_trace_gas(y, 0.0))[0].ruin
    assert not verdict(with_a_zero, other_head=lambda y: with_a_zero(y, 7.0))[0].ruin
    assert verdict(with_a_zero, other_head=lambda y: with_a_zero(y, error=1e-3))[0].ruin
