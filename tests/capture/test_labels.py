"""An extra item of a sample is dropped only if it is a label."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.kit import sqnr
from xnnquant import CalibrationError, quantize


class Optional(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.fc, self.function = nn.Linear(8, 8), function
        self.eval()

    def forward(self, x, a=None, b=None):
        return self.fc(x) if a is None and b is None else self.function(self.fc(x), a, b)


class Flagged(Optional):
    def forward(self, x, return_features=False):
        return x if return_features else self.fc(x)


def samples(**extras):
    return [{"x": torch.randn(1, 8)} | {name: draw() for name, draw in extras.items()} for _ in range(8)]


@pytest.mark.parametrize(
    ("function", "names"),
    [(lambda y, a, b: y * a + b, "ab"), (lambda y, a, _: (y * a, a.sum(1)), "a")],
    ids=["two that work only together", "one that adds an output"],
)
def test_an_input_that_the_example_lacks_is_refused(function, names):
    data = samples(**dict.fromkeys(names, lambda: torch.randn(1, 8)))
    with pytest.raises(CalibrationError, match="which the example inputs lack"):
        quantize(Optional(function), data[0]["x"], data)


LABELLED = {
    "a loss after other logits": lambda: Optional(lambda y, a, _: (y[:, :4], F.cross_entropy(y, a))),
    "a loss for each row": lambda: Optional(lambda y, a, _: F.cross_entropy(y, a, reduction="none")),
    "a flag in the label's place": lambda: Flagged(None),
}


@pytest.mark.parametrize("name", LABELLED)
def test_a_label_is_dropped(name):
    model, data = LABELLED[name](), [(torch.randn(1, 8), torch.tensor([index])) for index in range(8)]
    assert sqnr(model(data[0][0]), quantize(model, data[0][0], data).module(data[0][0])) > 30
