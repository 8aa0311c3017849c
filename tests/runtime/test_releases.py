"""The oldest ExecuTorch that loads a program. With --oldest, the claims are tried on the wheel of 1.4.1."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xnnquant
from tests.kit import (
    DYNAMIC,
    STATIC,
    Net,
    OneInputNet,
    chain,
    draws,
    everywhere,
    least_sqnr,
    operators,
    plugin_convert,
    sqnr,
)
from xnnquant.cli import main
from xnnquant.runtime.lowering import lower
from xnnquant.runtime.stack import executorch_at_least
from xnnquant.runtime.summary import summarize
from xnnquant.runtime.targets import Call

NEEDS_1_6 = pytest.mark.skipif(not executorch_at_least("1.6"), reason="only 1.6 lowers this")
NEWER = {
    "tanh GELU in the delegate": lambda _, x: F.gelu(x, approximate="tanh"),
    "aten::bucketize": lambda m, x: torch.bucketize(x, m.edges),
}


def newer_program(feature):
    model = Net(NEWER[feature], edges=torch.tensor([-1.0, 0.0, 1.0]))
    return lower({"forward": torch.export.export(model, (torch.randn(2, 8),))}).program


@NEEDS_1_6
@pytest.mark.parametrize("feature", NEWER)
def test_inspect_names_the_release_that_a_program_needs(feature, tmp_path, capsys):
    (tmp_path / "model.pte").write_bytes(newer_program(feature))
    assert main(["inspect", str(tmp_path / "model.pte")]) == 0
    assert f"Oldest runtime: ExecuTorch 1.6.0, for {feature}\n" in capsys.readouterr().out


@NEEDS_1_6
@pytest.mark.parametrize("feature", NEWER)
def test_the_oldest_runtime_refuses_those(feature, oldest):
    with pytest.raises(xnnquant.ProgramError, match=r"Unhandled node type|Missing operator"):
        oldest.run(newer_program(feature), [Call("forward", [torch.randn(2, 8)])])


def around_a_gelu(mean):
    first = nn.Linear(16, 64)
    with torch.no_grad():
        first.weight *= 0.3
        first.bias.fill_(mean)
    return chain(first, nn.GELU("tanh"), nn.Linear(64, 8, bias=False))


def gelu_forms(graph):
    gelus = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.gelu.default)
    return [node.kwargs.get("approximate", "erf") for node in gelus]


@pytest.mark.parametrize(
    ("config", "mean", "forms"),
    [(DYNAMIC, 0, ["erf"]), (STATIC, 0, ["erf"]), (DYNAMIC, -3, []), (STATIC, -3, ["tanh"])],
)
def test_a_tanh_gelu_is_the_erf_form_only_where_that_is_as_good(config, mean, forms):
    """At -3 the two forms are 19 dB apart."""
    model, samples = around_a_gelu(mean), draws(32, 16)
    own = xnnquant.quantize(model, samples[0], samples, quantizer=everywhere(config)).module
    for graph in (own, plugin_convert(model, samples[0], everywhere(config))):
        assert gelu_forms(graph) == forms
        assert sqnr(model(*samples[0]), graph(*samples[0])) > 30


def test_a_gelu_whose_result_stays_float_is_exact():
    model, samples = around_a_gelu(0), draws(32, 16)
    quantizer = everywhere(DYNAMIC).set_module_name("2", None)
    graph = xnnquant.quantize(model, samples[0], samples, quantizer=quantizer).module
    assert gelu_forms(graph) == []
    # A layer beside it makes this a quantized program, and leaves the GELU's input as it is.
    beside = OneInputNet(lambda m, x: (F.gelu(x, approximate="tanh"), m.layer(x)), layer=nn.Linear(16, 4))
    graph = xnnquant.quantize(beside, samples[0], samples, quantizer=everywhere(DYNAMIC)).module
    hard = torch.tensor([0, 1e-20, 0.5, 3, 10, 300, 1e20, torch.inf])
    hard = torch.cat([hard, -hard]).expand(32, 16)
    torch.testing.assert_close(graph(hard)[0], beside(hard)[0], equal_nan=True)


def test_without_data_the_example_decides():
    for mean in (0, -3):
        with pytest.warns(xnnquant.XnnquantWarning, match="No calibration data"):
            graph = xnnquant.quantize(around_a_gelu(mean), draws(32, 16)[0]).module
        assert (torch.ops.aten.sigmoid.default in operators(graph)) == (mean == -3)


def test_both_replacements_need_only_the_oldest_runtime():
    model = Net(lambda m, x: (m.usual(x), m.negative(x)), usual=around_a_gelu(0), negative=around_a_gelu(-3))
    samples = draws(32, 16)
    result = xnnquant.quantize(model, samples[0], samples, quantizer=everywhere(DYNAMIC))
    summary = summarize(result.to_pte())
    assert (summary.oldest_runtime, summary.operators_outside) == ("1.4.1", {})
    assert least_sqnr(model, result.to_pte(), samples[:2]) > 33
    assert "Oldest runtime: ExecuTorch 1.4.1\n" in str(result.report)
