"""After `calibration=`, steps and ranges follow the weights, whether those train or are replaced."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.kit import DYNAMIC, FOUR_BIT, STATIC, assert_same_state, chain, conv, draws, everywhere, mlp, norm, sqnr
from xnnquant import CalibrationError, convert, freeze_observers, prepare_qat, quantize


def cnn():
    return chain(conv(4, 8), norm(8), nn.ReLU(), conv(8, 8), nn.ReLU(), conv(8, 4))


def accuracy(wanted, module, samples):
    with torch.no_grad():
        return sqnr(*(torch.cat([each(*sample) for sample in samples]) for each in (wanted, module)))


def fit(prepared, teacher, samples, parameters, rate, steps=400):
    optimizer = torch.optim.Adam(parameters, rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        optimizer.zero_grad()
        F.mse_loss(prepared(*(sample := samples[step % len(samples)])), teacher(*sample).detach()).backward()
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize(
    ("chosen", "size", "rate", "training", "least"),
    [
        (STATIC, 10, 0.05, True, 25),
        (STATIC, 10, 0.05, False, 25),
        (STATIC, 0.02, 0.02, True, 22),
        (DYNAMIC, 10, 0.05, True, 30),
        (FOUR_BIT, 10, 0.05, True, 15),
    ],
    ids=["larger", "in eval mode", "smaller", "dynamic", "4-bit"],
)
def test_a_new_head_reaches_targets_of_another_size(chosen, size, rate, training, least):
    model, samples = mlp(16, 16, 8), draws(64, 16, count=16)
    teacher = copy.deepcopy(model)
    teacher[2].reset_parameters()
    for parameter in teacher[2].parameters():
        parameter.data *= size
    prepared = prepare_qat(model, samples[0], everywhere(chosen), calibration=samples).train(training)
    fit(prepared, teacher, samples, prepared[2].parameters(), rate, steps=600)
    assert accuracy(teacher, convert(prepared).module, draws(64, 16)) > least


def by_submodule(prepared, tuned):
    for index in (0, 1, 3, 5):
        prepared[index].load_state_dict(tuned[index].state_dict())


def by_module(prepared, tuned):
    for index in (0, 1, 3, 5):
        prepared[index] = copy.deepcopy(tuned[index])


REPLACEMENTS = {
    "load_state_dict": lambda prepared, tuned: prepared.load_state_dict(tuned.state_dict(), strict=False),
    "submodules' load_state_dict": by_submodule,
    "new submodules": by_module,
}


@pytest.mark.parametrize("name", REPLACEMENTS)
@pytest.mark.parametrize("steps", [0, 2])
def test_other_weights_are_calibrated_again(name, steps):
    samples, unseen, tuned = draws(1, 4, 8, 8, count=16), draws(1, 4, 8, 8), cnn()
    tuned[3].weight.data *= 5
    prepared = prepare_qat(cnn(), samples[0], calibration=samples)
    fit(prepared.train(), tuned, samples, prepared.parameters(), 1e-4, steps)
    REPLACEMENTS[name](prepared, tuned)
    wanted = accuracy(tuned, quantize(tuned, samples[0], samples).module, unseen)
    assert accuracy(tuned, convert(prepared).module, unseen) == pytest.approx(wanted, abs=0.5)
    assert accuracy(tuned, prepared.eval(), unseen) == pytest.approx(wanted, abs=0.5)


def test_without_the_samples_other_weights_need_new_ranges():
    samples, tuned = draws(1, 4, 8, 8, count=16), cnn()
    stored = pickle.dumps(prepare_qat(cnn(), samples[0], calibration=samples))
    assert not any(x.numpy().tobytes() in stored for (x,) in samples[1:])
    (prepared := pickle.loads(stored)).load_state_dict(tuned.state_dict(), strict=False)
    with pytest.raises(CalibrationError, match="No data has reached"):
        convert(prepared)
    assert accuracy(tuned, prepared, samples) > 25
    assert accuracy(tuned, convert(prepared).module, samples) > 25


def test_an_average_of_the_state_dict_keeps_what_was_trained():
    model, samples, teacher = mlp(16, 16, 8), draws(64, 16, count=16), mlp(16, 16, 8)
    prepared = prepare_qat(model, samples[0], everywhere(STATIC), calibration=samples)
    average = copy.deepcopy(prepared)
    fit(prepared.train(), teacher, samples, prepared.parameters(), 0.03, steps=100)
    with torch.no_grad():
        for old, new in zip(average.state_dict().values(), prepared.state_dict().values(), strict=True):
            old.copy_(new)
    assert_same_state(convert(average).module, convert(prepared).module.state_dict())


def test_a_small_change_that_outgrows_the_ranges_is_calibrated_again_and_frozen_ranges_stay_frozen():
    samples, model = draws(1, 4, 8, 8, count=16), cnn()
    freeze_observers(prepared := prepare_qat(model, samples[0], calibration=samples))
    model[3].bias.data += 2
    prepared[3].load_state_dict(model[3].state_dict())
    assert accuracy(model, convert(prepared).module, samples) > 30
    assert not any(each.observer_enabled for each in prepared.xnnquant.children())
