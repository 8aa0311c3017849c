"""What the runtime cannot run is refused before calibration, by its module and its operator."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import xnnquant
from tests.kit import QAT, OneInputNet, chain, everywhere
from xnnquant import ModelError
from xnnquant.cli import main
from xnnquant.runtime import kernel_check

EXAMPLE = (torch.randn(4, 4),)


def ending_in(function):
    return OneInputNet(lambda m, x: m.tail(m.fc(x)), fc=nn.Linear(4, 4), tail=OneInputNet(lambda _, x: function(x)))


def unread_samples():
    pytest.fail("calibration has begun")
    yield


ENTRY_POINTS = {
    "quantize": lambda model: xnnquant.quantize(model, EXAMPLE, unread_samples(), dynamic_shapes=(None,)),
    "prepare": lambda model: xnnquant.prepare(model, EXAMPLE),
    "tune": lambda model: xnnquant.tune(model, EXAMPLE, unread_samples(), min_sqnr=30, dynamic_shapes=(None,)),
    "prepare_qat": lambda model: xnnquant.prepare_qat(model, EXAMPLE, everywhere(QAT)),
    "prepare_qat with data": lambda model: xnnquant.prepare_qat(model, EXAMPLE, calibration=unread_samples()),
    "quantize_submodules": lambda model: xnnquant.quantize_submodules(model, ["tail"], [EXAMPLE]),
}


def counts(x):
    return (x[:, 0] > 0).long() + 1


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_a_size_without_a_bound_is_refused(name):
    model = ending_in(lambda x: x.repeat_interleave(counts(x), 0))
    with pytest.raises(ModelError, match=r"'tail' calls aten.repeat_interleave.*no upper bound.*torch._check"):
        ENTRY_POINTS[name](model)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.linalg.cholesky(x @ x.T), r"aten.linalg_cholesky \(.*.py, line \d+\).*app"),
        (lambda x: x.round().unique(), "aten._unique2.*no kernel"),
        (lambda x: x.sinc().lgamma(), "aten.lgamma.*other operators"),
        (lambda x: x.new_ones(counts(x).sum().item()), r"aten.new_ones.*number from item\(\)"),
        pytest.param(
            lambda x: torch.polar(x, x).sqrt().real, "aten.(complex|sqrt).*(kernel|lower)", marks=pytest.mark.slow
        ),
        pytest.param(
            lambda x: x.to(torch.uint16).float(), "aten.to.*does not take torch.uint16", marks=pytest.mark.slow
        ),
    ],
)
def test_the_refusal_names_the_module_the_operator_and_the_fix(function, message):
    with pytest.raises(ModelError, match=f"The module 'tail' calls {message}"):
        xnnquant.prepare(ending_in(function), EXAMPLE)


def test_a_size_that_an_input_bounds_is_accepted():
    def forward(x):
        count = counts(x).sum().item()
        torch._check(count <= 2 * x.shape[0])
        return x.new_ones(count), x[x > 0], x[: (x[:, 0] > 0).sum().item()]

    prepared = xnnquant.prepare(ending_in(forward), EXAMPLE, dynamic_shapes=({0: Dim.DYNAMIC},))
    assert len(prepared(*EXAMPLE)) == 3


def test_common_operators_are_not_tried():
    tried = set(kernel_check._KNOWN_TO_RUN)
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    xnnquant.prepare(chain(nn.Conv1d(4, 4, 1), nn.GroupNorm(2, 4), nn.SiLU(), layer), (torch.randn(1, 4, 4),))
    assert tried == kernel_check._KNOWN_TO_RUN


def test_the_command_refuses_it_too(tmp_path, capsys):
    model = ending_in(lambda x: x.repeat_interleave(counts(x), 0))
    torch.export.save(torch.export.export(model, EXAMPLE), tmp_path / "model.pt2")
    assert main(["quantize", str(tmp_path / "model.pt2"), "-o", str(tmp_path / "model.pte")]) != 0
    assert "'tail' calls aten.repeat_interleave" in capsys.readouterr().err
    assert not (tmp_path / "model.pte").exists()
