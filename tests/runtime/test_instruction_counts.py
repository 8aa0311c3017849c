"""The estimate of work against qemu's count, on models that its prices were not fitted to."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xnnquant
from benchmarks import instructions
from tests.kit import DYNAMIC, GROUPED, STATIC, OneInputNet, everywhere
from xnnquant.config.recovery import PLAIN_ROUNDING
from xnnquant.runtime.targets import Call

pytestmark = pytest.mark.arm


def mobile_block():
    def forward(m, x):
        x = F.hardswish(m.stem(x))
        wide = F.silu(m.depthwise(F.silu(m.expand(x))))
        gate = m.excite(m.squeeze(wide.mean((2, 3), keepdim=True)).relu()).sigmoid()
        return F.max_pool2d(x + m.project(wide * gate), 2).flatten(1)

    model = OneInputNet(
        forward,
        stem=nn.Conv2d(3, 16, 3, 2, 1),
        expand=nn.Conv2d(16, 88, 1),
        depthwise=nn.Conv2d(88, 88, 5, 1, 2, groups=88),
        squeeze=nn.Conv2d(88, 24, 1),
        excite=nn.Conv2d(24, 88, 1),
        project=nn.Conv2d(88, 16, 1),
    )
    return model, torch.randn(1, 3, 44, 44)


def transformer_block():
    def forward(m, x):
        query, key, value = m.qkv(m.norm(x)).view(1, 45, 3, 3, 32).permute(2, 0, 3, 1, 4)
        x = x + m.out(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return x + m.down(F.gelu(m.up(m.norm(x))))

    linears = {
        "qkv": nn.Linear(96, 288),
        "out": nn.Linear(96, 96),
        "up": nn.Linear(96, 384),
        "down": nn.Linear(384, 96),
    }
    return OneInputNet(forward, norm=nn.LayerNorm(96), **linears), torch.randn(1, 45, 96)


def decoder(batch):
    def forward(m, x):
        return m.last(torch.cat([m.up(x).relu(), F.interpolate(x, scale_factor=2, mode="bilinear")], 1))

    model = OneInputNet(forward, up=nn.ConvTranspose2d(48, 24, 4, 2, 1), last=nn.Conv2d(72, 5, 1))
    return model, torch.randn(batch, 48, 12, 12)


@pytest.mark.parametrize(
    ("make", "chosen"),
    [
        (mobile_block, STATIC),
        (mobile_block, DYNAMIC),
        (mobile_block, torch.float16),
        (transformer_block, torch.float16),
        (lambda: decoder(1), STATIC),
        (lambda: decoder(2), STATIC),
        (transformer_block, STATIC),
        (transformer_block, DYNAMIC),
        (transformer_block, GROUPED),
    ],
)
def test_the_estimate_is_within_15_percent_of_the_count(make, chosen):
    model, sample = make()
    result = xnnquant.quantize(model, sample, [sample], quantizer=everywhere(chosen), recovery=PLAIN_ROUNDING)
    count = 1e6 * instructions.of_one_call(result.to_pte(verify=False), Call("forward", [sample]))
    assert result.report.work.program["forward"] == pytest.approx(count, rel=0.15)


def test_the_benchmark_of_architectures_judges_and_counts_a_family(monkeypatch):
    architectures = pytest.importorskip("benchmarks.architectures")  # it needs the examples' packages
    from benchmarks.families import kit

    make = kit.from_module(lambda: nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 16, 3, 2)))
    monkeypatch.setitem(architectures.FAMILIES, "tiny", ("a task", make))
    ours, in_float = (architectures.measured("tiny", builder) for builder in ("xnnquant", "Float"))
    assert (ours.outcome, in_float.outcome) == (architectures.RIGHT, architectures.RIGHT), (ours.cause, in_float.cause)
    assert 0 < ours.millions < in_float.millions
