"""The layers in the branches of a cond are quantized and delegated, and our own program still takes only one."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import xnnquant
from tests.kit import (
    STATIC,
    Net,
    OneInputNet,
    chain,
    conv,
    everywhere,
    exported,
    layers_outside,
    least_sqnr,
    norm,
    precisions,
    program_of,
    sqnr,
)
from xnnquant.deploy.report.work import Estimate
from xnnquant.runtime.loading import profile
from xnnquant.runtime.stack import executorch_at_least


def signed(*signs, shape=(1, 4, 8, 8)):
    return [(torch.randn(shape) + sign,) for sign in signs]


def early_exit():
    def forward(m, x):
        return torch.cond(x.mean() > 0, lambda y: m.deep(y), lambda y: y * 2, (m.stem(x).relu(),))

    return OneInputNet(forward, stem=conv(4, 8), deep=chain(conv(8, 16), norm(16), nn.ReLU(), conv(16, 8)))


def nested():
    """With two results, and a layer that both sides share."""

    def forward(m, x):
        def outer(y):
            z = m.a(y).relu()
            return torch.cond(x.mean() > 2, lambda t: m.b(t) + t, lambda t: m.shared(t), (z,)), z.mean((2, 3))

        def other(y):
            return m.shared(y), m.c(y.mean((2, 3)))

        image, vector = torch.cond(x.mean() > 0, outer, other, (m.stem(x),))
        return m.last(image), vector

    convs = {name: conv(8, 8) for name in ("a", "b", "shared", "last")}
    return OneInputNet(forward, stem=conv(4, 8), c=nn.Linear(8, 8), **convs)


def test_an_early_exit_skips_the_heavy_branch(tmp_path):
    model, samples = early_exit(), signed(1, -1, 1, -1)
    result = xnnquant.quantize(model, samples[0], samples, quantizer=everywhere(STATIC))
    assert set(result.weights) == {"stem.weight", "deep.0.weight", "deep.3.weight"}
    result.save_state(tmp_path / "state")
    program = xnnquant.load_state(model, samples[0], tmp_path / "state").to_pte()
    assert not layers_outside(program)
    assert least_sqnr(model, program, signed(-1, 1, 1, -1)) > 28
    convs = [sum("Convolution" in name for name, _ in profile(program, list(each), runs=1)) for each in samples[:2]]
    assert convs == [3, 1]


def test_the_plugin_flow_leaves_an_early_exit_closed():
    graph = everywhere(STATIC).transform_for_annotation(exported(early_exit(), signed(1)[0]))
    assert "higher_order.cond" in graph.code


@pytest.mark.slow
@pytest.mark.parametrize("flow", ["plugin", "own"])
def test_branches_nest(flow):
    model, samples = nested(), signed(1, -1, 3, 1, -1, 3)
    program = program_of(flow, model, samples)
    assert not layers_outside(program)
    assert least_sqnr(model, program, samples) > 25


def twice(combine):
    """Each cond is lopsided, so the plugin flow leaves it closed."""

    def forward(m, x):
        def step(layer):
            return lambda y: torch.cond(x.mean() > 0, lambda t: layer(t).relu(), lambda t: t.flip(1), (y,))

        return combine(step(m.a), step(m.b), m.stem(x))

    return OneInputNet(forward, stem=conv(), a=conv(), b=conv())


TWO_CONDS = {
    "in a row": lambda first, second, x: (y := first(x), second(y)),
    "side by side": lambda first, second, x: first(x) - second(x * 2),
    "within a branch": lambda first, second, x: torch.cond(
        x.abs().mean() > 0, lambda y: first(y) - second(y * 2), lambda y: y.flip(2), (x,)
    ),
}


@pytest.mark.parametrize(
    ("flow", "form", "chosen"),
    [
        ("own", "in a row", STATIC),
        ("plugin", "in a row", None),
        ("plugin", "side by side", STATIC),
        pytest.param("plugin", "within a branch", STATIC, marks=pytest.mark.slow),
        pytest.param("own", "within a branch", STATIC, marks=pytest.mark.slow),
    ],
)
def test_a_second_cond_leaves_the_first_ones_result_alone(flow, form, chosen):
    model, samples = twice(TWO_CONDS[form]), signed(1, -1, 1, -1)
    assert least_sqnr(model, program_of(flow, model, samples, chosen), samples) > 25


def test_selectors_reach_into_a_branch():
    model, samples = nested(), signed(1, -1, 3)
    quantizer = everywhere(STATIC).set_module_name("b", None).set_module_type(nn.Linear, None)
    result = xnnquant.quantize(model, samples[0], samples, quantizer=quantizer)
    assert set(result.weights) == {f"{name}.weight" for name in ("stem", "a", "shared", "last")}


def test_a_branch_that_calibration_never_takes_gets_no_static_range():
    model, samples = early_exit(), signed(-1, -1, -1, -1)
    with pytest.warns(xnnquant.XnnquantWarning, match="'deep.0' depends on a branch"):
        result = xnnquant.quantize(model, samples[0], samples, quantizer=everywhere(STATIC))
    found = precisions(result.module)
    of_a_conv = "dynamic int8" if executorch_at_least("1.6") else "float"
    assert [found[name] for name in ("stem", "deep.0", "deep.3")] == ["static int8", of_a_conv, of_a_conv]
    x = torch.randn(1, 4, 8, 8) / 2 + 0.1
    assert x.mean() > 0
    assert sqnr(model(x), result.module(x)) > 20


def test_a_branch_has_the_ranges_of_the_samples_that_take_it():
    """Neither the loud samples nor zeros would suit the layer that is meant for values around 100."""

    def forward(m, x):
        return torch.cond(x.mean() < 200, lambda y: m.quiet(y - 100), lambda y: m.loud(y), (x,))

    model, samples = OneInputNet(forward, quiet=conv(), loud=conv()), signed(100, 1000, 100, 1000, 100)
    result = xnnquant.quantize(
        model, samples[0], samples, quantizer=everywhere(STATIC).set_operator_type(torch.ops.aten.sub.Tensor, None)
    )
    assert sqnr(model(*samples[0]), result.module(*samples[0])) > 35


def test_the_report_counts_the_branch_that_the_example_takes():
    model, samples = early_exit(), signed(1, -1, 1, -1)
    methods = [xnnquant.quantize(model, example, samples)._program.methods for example in samples[:2]]
    deep, shallow = (Estimate(each).report.program["forward"] for each in methods)
    assert deep > 1.5 * shallow


@pytest.mark.parametrize("flow", ["plugin", pytest.param("own", marks=pytest.mark.slow)])
def test_the_other_branch_poisons_nothing(flow):
    def forward(m, x, ids):
        def high(x, ids):
            return m.a(x.log() + m.table(ids - 10))

        def low(x, ids):
            return m.b((-x).log() + m.table(ids))

        return torch.cond(ids.min() >= 10, high, low, (x, ids))

    model = Net(forward, a=nn.Linear(16, 16), b=nn.Linear(16, 16), table=nn.Embedding(10, 16))
    samples = [(sign * (torch.rand(8, 16) + 0.5), torch.randint(10, (8,)) + 5 * (sign + 1)) for sign in (1, -1) * 4]
    assert least_sqnr(model, program_of(flow, model, samples), samples) > 30


@pytest.mark.slow
def test_a_variable_size_may_choose_the_branch():
    def forward(m, x):
        return torch.cond(x.shape[0] > 4, lambda y: m.a(y), lambda y: m.b(y).tanh(), (x,))

    model = OneInputNet(forward, a=nn.Linear(16, 16), b=nn.Linear(16, 16))
    samples = [(torch.randn(rows, 16),) for rows in (3, 8, 4, 5)]
    program = xnnquant.quantize(model, samples[0], samples, dynamic_shapes=({0: Dim("rows", max=8)},)).to_pte()
    assert not layers_outside(program)
    assert least_sqnr(model, program, samples) > 30
