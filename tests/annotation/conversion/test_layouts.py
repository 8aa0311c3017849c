"""Channels-last tensors on their way into the delegate, and out to portable kernels."""

import pytest
import torch
import torch.nn.functional as F

import xnnquant
from tests.kit import DYNAMIC, STATIC, Net, conv, everywhere, least_sqnr, program_of
from xnnquant.graph.nodes import aten, calls_to


def quantized(model):
    # With equal sizes, a wrong transposition would still run.
    samples = [(torch.randn(1, 4, 4, 4).contiguous(memory_format=torch.channels_last),) for _ in range(4)]
    return xnnquant.quantize(model, samples[0], samples, quantizer=everywhere(STATIC)), samples


@pytest.mark.parametrize("before", [lambda x: x, torch.atan, torch.tanh], ids=["input", "portable", "delegated"])
def test_arithmetic_on_a_channels_last_tensor(before):
    model = Net(lambda m, x: m.conv((before(x) - m.mean).relu()), conv=conv(), mean=torch.randn(1, 4, 1, 1))
    result, samples = quantized(model)
    assert least_sqnr(model, result.to_pte(), samples) > 30


def test_a_conv_reads_such_an_input_directly():
    assert not calls_to(quantized(Net(lambda m, x: m.conv(x), conv=conv()))[0].module, aten.mul.Tensor)


def portable_kernels(m, x):
    """On that layout the first two are wrong, and the others fail."""
    y = m.conv(x)
    wrong = y.flip(1), y.log_softmax(2)
    masked = torch.where(torch.arange(4) > 0, y.atan(), y)
    return *wrong, masked, y.cumsum(2), y[:, :, ::2], y[:, :, :4], F.group_norm(y, 2), x.argmax(1, keepdim=True)


@pytest.mark.filterwarnings("ignore:Nothing was quantized")
@pytest.mark.parametrize(("flow", "chosen"), [("own", STATIC), ("plugin", STATIC), ("own", None), ("plugin", None)])
def test_portable_kernels_get_the_ordinary_layout(flow, chosen):
    model = Net(portable_kernels, conv=conv())
    samples = [(torch.randn(1, 4, 4, 4).contiguous(memory_format=torch.channels_last),)]
    assert least_sqnr(model, program_of(flow, model, samples, everywhere(chosen)), samples) > 30


@pytest.mark.filterwarnings("ignore:Nothing was quantized")
def test_channels_last_weights_pass_their_layout_on():
    model = Net(portable_kernels, conv=conv()).to(memory_format=torch.channels_last)
    samples = [(torch.randn(1, 4, 4, 4),)]
    assert least_sqnr(model, program_of("own", model, samples, everywhere(None)), samples) > 30


def writes_its_input(m, x):
    return m.conv(x.mul_(0.5).add_(1)).cumsum(2)


OTHER_RISKS = {
    "a cat of one tensor": (4, lambda m, x: torch.cat([m.conv(x)] * 2, 1)),
    "an operand of a lower rank": (4, lambda m, x: (y := m.conv(x).sigmoid()) + y.mean((0, 2)).cumsum(0)[:, None]),
    "an input of one channel": (1, lambda m, x: m.conv(x)),
    "an input that is written": (4, writes_its_input),
    "a layout that the model asks for": (4, lambda m, x: m.conv(x).to(memory_format=torch.channels_last).flip(1)),
}


@pytest.mark.parametrize("risk", OTHER_RISKS)
def test_other_readers_that_lose_the_layout(risk):
    channels, forward = OTHER_RISKS[risk]
    model = Net(forward, conv=conv(channels))
    example = torch.empty(1, channels, 4, 4, memory_format=torch.channels_last).normal_()
    program = program_of("plugin", model, [(example.clone(),)], DYNAMIC)
    assert least_sqnr(model, program, [(example,)]) > 30


def test_a_saved_state_gets_no_second_copy(tmp_path):
    model = Net(lambda m, x: m.conv(x).cumsum(2).flip(1), conv=conv())
    result, samples = quantized(model)
    result.save_state(tmp_path / "state")
    opened = xnnquant.load_state(model, samples[0], tmp_path / "state")
    assert len(calls_to(opened.module, aten.permute_copy.default)) == 1
    assert least_sqnr(model, opened.to_pte(), samples) > 30
