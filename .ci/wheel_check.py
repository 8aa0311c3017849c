"""Run by .ci/run beside an installed wheel: quantize a model, write its program and its report."""

import sys
from pathlib import Path

import torch
from torch import nn

import xnnquant

package = Path(xnnquant.__file__).resolve().parent
if Path.cwd().resolve() not in package.parents or not (package / "py.typed").exists():
    sys.exit(f"{package} is not a complete copy from the wheel")
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)).eval()
samples = [torch.randn(1, 3, 8, 8) for _ in range(16)]
result = xnnquant.quantize(model, samples[0], samples)
result.save("model.pte")
result.report.to_html("report.html")
torch.testing.assert_close(result(samples[0]), model(samples[0]), atol=0.05, rtol=0)
print(result.report.program)
