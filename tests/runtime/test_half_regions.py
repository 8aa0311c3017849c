"""Operators in float16, on the real runtime."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xnnquant
from tests.kit import (
    DYNAMIC,
    STATIC,
    TARGETS,
    Net,
    OneInputNet,
    chain,
    conv,
    deploy,
    draws,
    everywhere,
    exported,
    images,
    least_sqnr,
    mlp,
    precisions,
    program_of,
    tokens,
)
from xnnquant.config.precisions import FLOAT16
from xnnquant.engine.search.sizes import weight_bytes
from xnnquant.runtime.targets import Call

HALF = torch.float16
FINER_THAN_INT8_DB = 50
FLOAT32_DB = 100

FUNCTIONS = [
    F.silu,
    F.gelu,
    F.hardswish,
    F.hardsigmoid,
    F.leaky_relu,
    torch.sigmoid,
    torch.tanh,
    torch.abs,
    torch.neg,
    torch.exp,
    torch.square,
    lambda x: x**2,
    lambda x: x.clamp(min=0.1),
    lambda x: x / x.sigmoid(),
    lambda x: x.maximum(x.tanh()).minimum(x.sigmoid()),
    lambda x: x - x.mean((2, 3), keepdim=True),
    lambda x: F.avg_pool2d(x, 2),
    lambda x: F.max_pool2d(x, 2),
    lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    lambda x: F.pad(x, (1, 1, 2, 0)),
    lambda x: x.softmax(-1),
    lambda x: x @ x.transpose(2, 3),
    lambda x: torch.cat([x[:, :1], x[:, 1:].tanh()], 1),
]


def with_names(config, names):
    quantizer = everywhere(config)
    for name, chosen in names.items():
        quantizer.set_module_name(name, chosen)
    return quantizer


def count(kernels, word):
    return sum(word in name for name in kernels)


def test_each_operator_runs_in_float16():
    def forward(m, x):
        y = m.conv(x)
        return [function(y) for function in FUNCTIONS]

    model = Net(forward, conv=conv())
    outcome = deploy("own", model, images(), HALF)
    assert FINER_THAN_INT8_DB < outcome.sqnr < FLOAT32_DB
    assert outcome.is_one_delegate
    assert not count(outcome.kernels, "F32")


def test_all_precisions_meet_in_one_delegate_without_more_transposes():
    order = [HALF, STATIC, HALF, DYNAMIC, HALF, None, HALF]
    model = chain(*(chain(conv(8, 8), nn.ReLU()) for _ in order))
    quantizer = with_names(None, {str(index): config for index, config in enumerate(order)})
    outcome = deploy("own", model, images(channels=8), quantizer)
    assert outcome.is_one_delegate
    assert outcome.sqnr > 35
    assert count(outcome.kernels, "Convolution (NHWC, F16)") == 4
    assert count(outcome.kernels, "Transpose") == 2


def test_weights_take_the_bytes_that_the_search_expects():
    model = chain(conv(64, 64), conv(64, 64, 7, groups=64), nn.Flatten(), nn.Linear(256, 64))
    outcome = deploy("own", model, images(channels=64, size=2), HALF)
    expected = sum(weight_bytes(node, FLOAT16) for node in outcome.graph.graph.nodes)
    assert expected < len(outcome.program) < 1.1 * expected


READERS_OF_CONSTANTS = {
    "conv": lambda m, x: m.conv(x),
    "depthwise conv": lambda m, x: m.depthwise(x),
    "linear": lambda m, x: m.linear(x),
    "arithmetic": lambda m, x: m.conv((x.tanh() - m.table) * 3),
    "product": lambda m, x: x.sigmoid() @ m.table,
    "cat": lambda m, x: torch.cat([x.sigmoid(), m.table], 1).tanh(),
    "float16 buffer": lambda m, x: m.linear(x.tanh() * m.row.float()),
}


@pytest.mark.parametrize("reader", READERS_OF_CONSTANTS)
def test_constants_load_where_xnnpack_falls_back_to_float32(reader):
    """It does so everywhere on a Cortex-A53, and behind a resize on x86. The first conv brings the weight cache in."""

    def forward(m, x):
        resized = F.interpolate(m.first(x), scale_factor=2, mode="bilinear")
        return READERS_OF_CONSTANTS[reader](m, resized)

    layers = {"first": conv(), "conv": conv(), "depthwise": conv(groups=4), "linear": nn.Linear(8, 8)}
    model = Net(forward, **layers, table=torch.randn(1, 4, 8, 8), row=torch.randn(8).half())
    outcome = deploy("own", model, images(1, size=4), with_names(HALF, {"first": None}))
    assert outcome.sqnr > FINER_THAN_INT8_DB


@pytest.mark.parametrize("config", [HALF, None], ids=["float16", "float32"])
def test_a_float_1d_conv_runs_between_int8_ones(config):
    model = chain(
        nn.Conv1d(4, 8, 3),
        chain(nn.Conv1d(8, 8, 3), nn.ReLU()),
        nn.Conv1d(8, 8, 3, groups=8),
        nn.ConvTranspose1d(8, 8, 2, stride=2),
        nn.Conv1d(8, 4, 1),
    )
    outcome = deploy("own", model, (torch.randn(2, 4, 16),), with_names(STATIC, {"1": config, "3": config}))
    assert outcome.is_one_delegate
    assert outcome.sqnr > 30
    if config is HALF:
        assert count(outcome.kernels, "F16") == 2


def test_movement_between_int8_layers_keeps_both_scales():
    def forward(m, x):
        return m.last(torch.cat([m.quiet(x), 20 * m.loud(x)], 1))

    model = Net(forward, quiet=conv(), loud=conv(), last=conv(8, 4))
    outcome = deploy("own", model, images(), everywhere(STATIC).set_operator_type(torch.ops.aten.cat, HALF))
    assert precisions(outcome.graph)["cat"] == "float16"
    assert outcome.sqnr > 30


def test_layers_with_equal_weights_and_calls_of_one_layer_stay_apart():
    model = Net(lambda m, x: m.second(m.first(m.first(x))), first=conv(), second=conv())
    model.second.weight.data.copy_(model.first.weight)
    outcome = deploy("own", model, images(), HALF)
    assert set(precisions(outcome.graph).values()) == {"float16"}
    assert outcome.sqnr > FINER_THAN_INT8_DB


def test_later_calls_may_be_larger_and_channels_last():
    def forward(m, x):
        y = F.silu(m.first(x))
        return m.last(y * y.mean((2, 3), keepdim=True))

    model = OneInputNet(forward, first=conv(), last=conv())
    samples = [(images(1, size=size)[0].contiguous(memory_format=torch.channels_last),) for size in (6, 16, 4)]
    side = torch.export.Dim("side", min=4, max=16)
    result = xnnquant.quantize(
        model, samples[0], samples, quantizer=everywhere(HALF), dynamic_shapes=({2: side, 3: side},)
    )
    assert FINER_THAN_INT8_DB < least_sqnr(model, result.to_pte(), samples) < FLOAT32_DB


def test_float16_survives_a_saved_state_and_a_pickle(tmp_path):
    model, inputs = mlp(16, 32, 32, 8), tokens()
    result = xnnquant.quantize(model, inputs, [inputs], quantizer=with_names(HALF, {"2": DYNAMIC}))
    twin = pickle.loads(pickle.dumps(result))
    result.save_state(tmp_path / "state")
    restored = xnnquant.load_state(model, inputs, tmp_path / "state")
    assert precisions(restored.module)["0"] == "float16"
    assert restored.to_pte() == twin.to_pte() == result.to_pte()


def test_the_unmodified_partitioner_gets_a_right_float32_program():
    outcome = deploy("plugin", chain(conv(), nn.SiLU(), conv()), images(), HALF)
    assert outcome.is_one_delegate
    assert outcome.sqnr > FLOAT32_DB


def test_explain_says_that_the_plugin_flow_has_no_float16():
    (row,) = everywhere(HALF).explain(exported(chain(conv()), images()))
    assert row.precision == "float"
    assert "partitioner" in row.reason


def test_the_report_has_the_error_of_sums_in_float16_and_their_size():
    model, samples = chain(nn.Linear(4096, 32)), draws(8, 4096)
    result = xnnquant.quantize(model, samples[0], samples, quantizer=everywhere(HALF))
    report = result.report
    assert 37 < report.outputs[0].sqnr < 43  # cortex-a76 gives 40, and x86 68
    assert 37 < report.layers[0].own_sqnr < 43
    assert least_sqnr(model, result.to_pte(), samples) > 37
    assert [(row.precision, row.bytes) for row in report.layers] == [("float16", 4 * 4097 * 32)]


@pytest.mark.parametrize("chosen", [STATIC, HALF], ids=["static", "float16"])
def test_a_constant_in_the_delegate_of_a_1d_conv(chosen):
    model = Net(lambda m, x: m.conv(x).tanh() + m.table, conv=nn.Conv1d(4, 4, 3), table=torch.randn(4, 6))
    quantizer = everywhere(HALF).set_module_name("conv", chosen)
    assert deploy("own", model, (torch.randn(1, 4, 8),), quantizer).sqnr > 30


def test_an_output_that_falls_back_to_float32_may_have_other_readers():
    """x86 has no resize in float16, and older phones have nothing."""

    def forward(m, x):
        resized = F.interpolate(m.conv(x), (4, 6), mode="bilinear")
        return resized, m.linear(resized.flatten(1)), resized.flatten(2).tanh(), m.exact(resized)

    model = OneInputNet(forward, conv=conv(), linear=nn.Linear(96, 4), exact=conv())
    quantizer = everywhere(HALF).set_module_name("exact", None)
    assert deploy("own", model, images(batch=1, size=3), quantizer).sqnr > FINER_THAN_INT8_DB


@pytest.mark.parametrize("fill", [1.0, -torch.inf])
def test_a_pad_keeps_its_value_where_xnnpack_falls_back_to_float32(fill):
    def forward(m, x):
        resized = F.interpolate(m.first(x), scale_factor=2, mode="bilinear")
        return F.pad(m.last(resized).flatten(2), (1, 0), value=fill)

    model, inputs = Net(forward, first=conv(), last=conv()), images(1, size=4)
    program = program_of("own", model, [inputs], HALF)
    for target in TARGETS:
        ((padded,),) = target.run(program, [Call("forward", list(inputs))])
        assert padded[..., 0].eq(fill).all()
