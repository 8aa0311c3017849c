"""Training on a GPU. Each test runs on the CPU too, so that it stays in order where there is none."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from xnnquant import XNNPACKQuantizer, convert, freeze_observers, prepare_qat, quantize
from xnnquant import get_symmetric_quantization_config as config

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NO_GPU)])


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU6())
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False), nn.BatchNorm2d(8), nn.SiLU())
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.block(x)).mean((2, 3)))

    @staticmethod
    def sample():
        return torch.randn(4, 3, 12, 12)


class Textual(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 64), nn.Linear(64, 16)
        self.block = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))

    def forward(self, ids):
        x = self.table(ids)
        return self.head(x + (checkpoint(self.block, x, use_reentrant=False) if self.training else self.block(x)))

    @staticmethod
    def sample():
        return torch.randint(50, (4, 12))


CASES = {
    "static": (Convolutional, config(is_per_channel=True, is_qat=True)),
    "learned ranges": (Convolutional, config(is_qat=True, learn_ranges=True)),
    "4-bit groups": (Textual, config(True, True, True, weight_qmin=-8, weight_qmax=7, group_size=32)),
}


def agreement(prepared, result, sample, device):
    with torch.no_grad():
        trained, deployed = prepared.eval()(sample.to(device)).cpu(), result.module(sample)
    return float(20 * torch.log10(deployed.norm() / (trained - deployed).norm().clamp(min=1e-30)))


def train(prepared, kind, device, *, autocast=False):
    optimizer = torch.optim.SGD(prepared.train().parameters(), 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            prepared(kind.sample().to(device)).float().square().mean().backward()
        optimizer.step()
    return prepared


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("way", ["moved afterwards", "there from the start", "autocast"])
def test_what_was_trained_is_deployed(device, case, way):
    (kind, chosen), first = CASES[case], device if way == "there from the start" else "cpu"
    model = kind().to(first)
    prepared = prepare_qat(model, (kind.sample().to(first),), XNNPACKQuantizer().set_global(chosen)).to(device)
    train(prepared, kind, device, autocast=way == "autocast")
    assert not torch.equal(prepared.head.weight.cpu(), model.head.weight.cpu())
    assert agreement(prepared, convert(prepared), kind.sample(), device) > 35
    assert {tensor.device.type for tensor in prepared.parameters()} == {device}


@pytest.mark.parametrize("kind", [Convolutional, Textual])
def test_training_starts_from_the_calibrated_result(device, kind):
    model, samples = kind().eval(), [(kind.sample(),) for _ in range(8)]
    on_device = [(sample.to(device),) for (sample,) in samples]
    prepared = prepare_qat(copy.deepcopy(model).to(device), on_device[0], calibration=on_device)
    assert agreement(prepared, quantize(model, samples[0], samples), kind.sample(), device) > 35
    assert agreement(train(prepared, kind, device), convert(prepared), kind.sample(), device) > 35


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_resumes_on_the_cpu(device, case):
    kind, chosen = CASES[case]
    trained, resumed = (prepare_qat(kind(), (kind.sample(),), XNNPACKQuantizer().set_global(chosen)) for _ in range(2))
    freeze_observers(train(trained.to(device), kind, device))
    resumed.load_state_dict(trained.state_dict())
    sample = kind.sample()
    assert torch.equal(convert(resumed).module(sample), convert(trained).module(sample))
