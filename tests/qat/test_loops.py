"""QAT under what real models and training loops do to a module."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.quantization.pt2e import disable_fake_quant, enable_observer

from tests.kit import QAT, Net, calibrate, chain, config, conv, everywhere, images, mlp, norm, sqnr, tokens
from xnnquant import CalibrationError, convert, freeze_observers, prepare_qat

ZEROS = (torch.zeros(2, 4, 8, 8),)  # an example that cannot stand in for a range that training missed


def auxiliary_head_shares_the_relu(m, x):
    x = m.relu(m.a(x))
    extra = m.relu(m.aux(x)) if m.training else None
    return m.c(m.relu(m.b(x) * 8)), extra


def each_mode_has_its_own_line(m, x):
    x = m.a(x)
    if m.training:
        return m.c(x + m.b(x) * (torch.rand(len(x), 1, 1, 1) > 0.1)), None
    return m.c(x + m.b(x)), None


def training_adds_noise(m, x):
    x = m.a(x)
    x = x + 0.01 * torch.randn_like(x) if m.training else x
    return m.c(x + 20 * m.b(x)), None


def training_sees_two_views(m, x):
    views = [x, x.flip(-1)] if m.training else [x]
    return sum(m.c(m.b(m.a(view))) for view in views), None


def deep_supervision_shares_the_head(m, x):
    stream = [m.a(x)]
    for block in (m.b, m.aux):
        stream.append(stream[-1] + 4 * block(stream[-1]))
    return [m.c(each) for each in (stream if m.training else stream[-1:])][::-1]


def rewritten_after_a_norm(m, x):
    x = F.silu(F.dropout(m.norm(m.a(x)), 0.05, m.training))
    return m.c(F.avg_pool2d(m.b(x), 2)), None


@pytest.mark.parametrize(
    "forward",
    [
        auxiliary_head_shares_the_relu,
        each_mode_has_its_own_line,
        training_adds_noise,
        training_sees_two_views,
        deep_supervision_shares_the_head,
        rewritten_after_a_norm,
    ],
)
def test_training_reaches_every_deployed_range(forward):
    model = Net(forward, a=conv(), b=conv(), c=conv(), aux=conv(), relu=nn.ReLU(), norm=nn.BatchNorm2d(4, momentum=1.0))
    prepared = calibrate(prepare_qat(model.train(), ZEROS), inputs := images(), inputs, inputs)
    result = convert(prepared)
    assert sqnr(prepared.eval().apply(disable_fake_quant)(*inputs)[0], result.module(*inputs)[0]) > 22


def test_a_range_that_training_never_reached_needs_calls_in_eval_mode():
    model = Net(lambda m, x: m.a(x) if m.training else m.b(m.a(x)), a=conv(), b=conv()).train()
    prepared = calibrate(prepare_qat(model, images()), images())
    with pytest.raises(CalibrationError, match="never reached 'b/output'"):
        convert(prepared)
    freeze_observers(prepared)
    result = convert(calibrate(prepared.apply(enable_observer).eval(), inputs := images()))
    assert sqnr(model.eval()(*inputs), result.module(*inputs)) > 25


def test_a_learned_range_that_starts_at_zero_grows():
    model = mlp(16, 16)
    nn.init.zeros_(model[0].weight), nn.init.zeros_(model[0].bias)
    prepared = prepare_qat(model, tokens(), everywhere(config(True, True, learn_ranges=True))).train()
    optimizer = torch.optim.Adam(prepared.parameters(), 0.03)
    for _ in range(300):
        optimizer.zero_grad()
        (loss := F.mse_loss(prepared(*(inputs := tokens())), inputs[0])).backward()
        optimizer.step()
    assert loss < 0.05


def test_an_average_of_the_state_dict_converts():
    prepared = prepare_qat(chain(conv(), nn.ReLU(), conv()).train(), ZEROS, everywhere(QAT))
    average, inputs = copy.deepcopy(prepared).eval(), images()
    for _ in range(3):
        prepared(*inputs)
        for old, new in zip(average.state_dict().values(), prepared.state_dict().values(), strict=True):
            old.copy_(0.999 * old + 0.001 * new)
    assert sqnr(prepared.eval()(*inputs), convert(average).module(*inputs)) > 40


class WithSettings(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.head, self.temperature = nn.Dropout(0.0), nn.Linear(16, 8), 1.0

    def forward(self, x):
        return self.drop(self.head(x)) / self.temperature

    def training_step(self, x):
        return self(x)

    def predict(self, x):
        return self.eval()(x)

    def count_parameters(self):
        return len(list(self.parameters()))

    def resize(self, classes):
        self.head = nn.Linear(16, classes)


def test_the_models_methods_and_settings_reach_the_quantized_forward():
    prepared, inputs = prepare_qat(WithSettings(), tokens()), tokens()
    assert torch.equal(before := prepared(*inputs), prepared.training_step(*inputs))
    prepared.temperature = 4.0
    assert torch.equal(prepared(*inputs), before / 4)
    prepared.drop.p = 1.0
    assert not prepared(*inputs).any()
    prepared.head = nn.Linear(16, 3)
    assert prepared.eval()(*inputs).shape == (2, 6, 3)
    assert sqnr(prepared(*inputs), convert(prepared).module(*inputs)) > 40


def test_the_models_methods_switch_and_list_the_whole_of_it():
    prepared = prepare_qat(WithSettings(), tokens(), everywhere(config(True, True, learn_ranges=True)))
    before = prepared(*(inputs := tokens()))
    prepared.predict(100 * inputs[0])
    assert torch.equal(prepared(*inputs), before)
    assert prepared.count_parameters() == len(list(prepared.parameters())) > 2
    prepared.resize(8)
    assert not torch.allclose(prepared(*inputs), before, atol=0.1)
    assert sqnr(prepared.head(*inputs).clamp(before.min(), before.max()), prepared(*inputs)) > 25


def test_a_cumulative_average_of_batch_statistics():
    model, batches = chain(conv(), norm()), [images()[0] * size for size in (1, 3, 5)]
    prepared = prepare_qat(model, images()).apply(disable_fake_quant)
    for each in (model, prepared):
        each.train()(*images())
        torch.optim.swa_utils.update_bn(batches, each)
    torch.testing.assert_close(prepared.get_submodule("1").state_dict(), model[1].state_dict())


def test_spectral_norm_trains():
    model, inputs = chain(nn.utils.parametrizations.spectral_norm(conv())).train(), images()
    prepared = prepare_qat(model, inputs).apply(disable_fake_quant)
    for _ in range(2):
        torch.testing.assert_close(prepared(*inputs), model(*inputs))


def test_the_models_own_casts_count_under_autocast():
    def forward(m, x):
        mixed = torch.lerp(x, m.a(x).type_as(x), 0.5)
        hidden = m.a(mixed)
        with torch.autocast("cpu", enabled=False):
            exact = m.b(hidden.float())
        return exact, hidden.float()

    model, inputs = Net(forward, a=nn.Linear(16, 16), b=nn.Linear(16, 8)).train(), tokens()
    prepared = prepare_qat(model, inputs).apply(disable_fake_quant)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(prepared(*inputs), model(*inputs))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.view_as(x)

    @staticmethod
    def backward(_, gradient):
        return -gradient


def test_a_custom_gradient_is_kept():
    layer, inputs, gradients = nn.Linear(16, 8), tokens(), []
    for forward in (lambda m, x: Reversal.apply(m.a(x)) + 1, lambda m, x: m.a(x) + 1):
        prepared = prepare_qat(Net(forward, a=layer).train(), inputs, everywhere(QAT))
        prepared(*inputs).sum().backward()
        gradients.append(prepared.a.weight.grad)
    assert gradients[0].any()
    torch.testing.assert_close(gradients[0], -gradients[1])
