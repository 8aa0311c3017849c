"""Each row of the operator table, lowered with the unmodified partitioner and run on the runtime."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.kit import (
    DYNAMIC,
    FOUR_BIT,
    GROUPED,
    PER_TENSOR,
    Net,
    XNNPACKQuantizer,
    between_convs,
    chain,
    config,
    conv,
    deploy,
    everywhere,
    images,
    mlp,
    tokens,
)
from xnnquant.annotation.planning.decisions import decided_nodes
from xnnquant.annotation.planning.operators import ROWS
from xnnquant.runtime.stack import executorch_at_least


def sandwich(function, channels=4):
    return lambda: (between_convs(function, channels), images())


def alone(make, inputs=images):
    return lambda: (chain(make()), inputs())


def of_inputs(function):
    return lambda: (Net(lambda _, x, y: function(x, y)), images() + images())


def weighted(function, inputs):
    return lambda: (Net(function, w=nn.Parameter(torch.randn(16, 8)), b=nn.Parameter(torch.randn(8))), inputs())


def signal():
    return (torch.randn(2, 4, 12),)


def rows():
    return (torch.randn(6, 16),)


# Each is one delegate with nothing outside it, and no float kernel between its first and last.
INT8 = {
    "linear": alone(lambda: nn.Linear(16, 8), tokens),
    "linear-vector": alone(lambda: nn.Linear(16, 16, bias=False), lambda: (torch.randn(16),)),
    "linear-addmm": weighted(lambda m, x: torch.addmm(m.b, x, m.w).relu(), rows),
    "linear-mm": weighted(lambda m, x: torch.mm(x, m.w), rows),
    "linear-matmul": weighted(lambda m, x: x @ m.w + m.b, tokens),
    "conv2d": alone(lambda: conv(stride=2)),
    "conv2d-grouped": alone(lambda: conv(groups=2, dilation=2)),
    "conv2d-depthwise": alone(lambda: conv(4, 8, groups=4)),
    "conv2d-same": alone(lambda: nn.Conv2d(4, 4, (2, 4), padding="same")),
    "conv2d-unbatched": alone(conv, lambda: (torch.randn(4, 8, 8),)),
    "conv1d": alone(lambda: nn.Conv1d(4, 6, 3, groups=2), signal),
    "conv_transpose": alone(lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1)),
    "conv_transpose-grouped": alone(lambda: nn.ConvTranspose2d(4, 6, 2, 2, groups=2)),
    "conv_transpose-1d": alone(lambda: nn.ConvTranspose1d(4, 6, 3, 2), signal),
    "add": of_inputs(torch.add),
    "add-relu": of_inputs(lambda x, y: (x + y).relu()),
    "add-relu6": of_inputs(lambda x, y: F.relu6(x + y)),
    "add-alpha": of_inputs(lambda x, y: torch.add(x, y, alpha=2)),
    "add-scalar": of_inputs(lambda x, y: x + 2 + y),
    "sub": of_inputs(torch.sub),
    "sub-reversed": of_inputs(lambda x, y: (1 - x) - y),
    "mul": of_inputs(torch.mul),
    "mul-relu": of_inputs(lambda x, y: (x * y).relu()),
    "mul-division": of_inputs(lambda x, y: (x + y) / 3),
    "mean": sandwich(nn.AdaptiveAvgPool2d(1)),
    "mean-dropped": sandwich(lambda x: x.mean((2, 3))[..., None, None]),
    "mean-width": sandwich(lambda x: x.mean(3, keepdim=True)),
    "cat": of_inputs(lambda x, y: torch.cat([x, 2 * y], 1)),
    "cat-repeated": sandwich(lambda x: torch.cat([x, x], 1), 8),
    "cat-seven": sandwich(lambda x: torch.cat([x, x.relu()] * 3 + [x], 2)),
    "cat-stack": of_inputs(lambda x, y: torch.stack([x, y], 1)),
    "relu": sandwich(lambda x: x.relu() + x),
    "hardtanh": sandwich(lambda x: x.clamp(-0.5, 0.75)),
    "hardtanh-one-sided": sandwich(lambda x: x.clamp(max=0.5)),
    "hardtanh-hardsigmoid": sandwich(F.hardsigmoid),
    "max_pool": sandwich(nn.MaxPool2d(3, 2, ceil_mode=True)),
    "max_pool-1d": lambda: (chain(nn.Conv1d(4, 4, 3), nn.MaxPool1d(2), nn.Conv1d(4, 4, 1)), signal()),
    "reshape": sandwich(lambda x: x.flatten(2).unsqueeze(2)),
    "reshape-shuffle": sandwich(lambda x: x.view(2, 2, 2, 8, 8).transpose(1, 2).reshape(2, 4, 8, 8)),
    "permute": sandwich(lambda x: x.swapaxes(1, 2), 8),
    "slice": sandwich(lambda x: x[:, 1:, 2:], 3),
    "slice-chunk": sandwich(lambda x: torch.mul(*x.chunk(2, 1)), 2),
    "slice-select": sandwich(lambda x: x[:, -1].unsqueeze(1), 1),
    "pad": sandwich(lambda x: F.pad(x, (0, 1, 2, 1))),
    "sigmoid": sandwich(torch.sigmoid),
    "sigmoid-silu": sandwich(F.silu),
    "tanh": sandwich(torch.tanh),
    "hardswish": sandwich(F.hardswish),
    "gelu": sandwich(F.gelu),
    "leaky_relu": sandwich(F.leaky_relu),
    "avg_pool2d": sandwich(nn.AvgPool2d(3, 2, 1)),
    "adaptive_avg_pool2d": sandwich(nn.AdaptiveAvgPool2d(2)),
    "cat-upsampling": sandwich(nn.Upsample(scale_factor=2)),
}
TESTED_BELOW = {"embedding", "recurrent", "dropout", "control flow"}


def test_every_row_has_a_test():
    assert {row.name for row in ROWS} <= {name.split("-")[0] for name in INT8} | TESTED_BELOW


@pytest.mark.parametrize("name", INT8)
def test_runs_in_int8_inside_the_delegate(name):
    outcome = deploy("plugin", *INT8[name]())
    assert outcome.sqnr > 27
    assert outcome.is_one_delegate, outcome.summary
    row = [decision for _, decision in decided_nodes(outcome.graph) if decision.operator == name.split("-")[0]]
    assert row
    assert all(decision.precision.startswith("static int8") for decision in row)
    # One conversion for each input and one for the output: any more would mean float work in between.
    assert sum("Convert" in kernel for kernel in outcome.kernels) <= len(outcome.inputs) + 1, outcome.kernels


@pytest.mark.parametrize("name", ["linear", "conv2d-depthwise", "conv1d", "conv_transpose"])
def test_per_tensor_weights(name):
    outcome = deploy("plugin", *INT8[name](), PER_TENSOR)
    assert outcome.sqnr > 30
    assert outcome.is_one_delegate


@pytest.mark.parametrize("name", ["linear-vector", "linear-addmm", "linear-matmul", "conv2d-grouped", "conv_transpose"])
def test_dynamic_layers(name):
    outcome = deploy("plugin", *INT8[name](), DYNAMIC)
    assert outcome.sqnr > 35
    assert outcome.is_one_delegate
    assert bool(outcome.float_layers) == (name.startswith("conv") and not executorch_at_least("1.6"))


@pytest.mark.parametrize("name", ["conv2d-depthwise", "conv2d-same", "conv1d", "conv_transpose-grouped"])
def test_layers_without_a_dynamic_kernel_stay_float(name):
    with pytest.warns(match="Nothing was quantized"):
        outcome = deploy("own", *INT8[name](), DYNAMIC)
    assert outcome.sqnr > 100
    assert outcome.float_layers == ["0"]


@pytest.mark.parametrize(
    ("flow", "chosen"), [("plugin", FOUR_BIT), ("plugin", GROUPED), ("own", config(weight_qmin=-8, weight_qmax=7))]
)
def test_four_bit_linears(flow, chosen):
    outcome = deploy(flow, mlp(256, 256, 64), tokens(256), chosen)
    assert 17 < outcome.sqnr < 40
    assert outcome.is_one_delegate
    assert len(outcome.program) < 0.7 * (256 * 256 + 256 * 64)


@pytest.mark.parametrize(("chosen", "least", "share"), [(DYNAMIC, 40, 0.28), (FOUR_BIT, 17, 0.16), (GROUPED, 18, 0.18)])
def test_embedding(chosen, least, share):
    quantizer = XNNPACKQuantizer().set_module_type(nn.Embedding, chosen)
    indices = (torch.randint(1000, (2, 5), dtype=torch.int32),)
    outcome = deploy("plugin", chain(nn.Embedding(1000, 64, padding_idx=0)), indices, quantizer)
    assert outcome.sqnr > least
    assert len(outcome.program) < share * 1000 * 64 * 4
    assert "quantized_ops_lib" in outcome.summary.libraries


def test_the_plugin_flow_quantizes_an_embedding_only_when_named():
    model, inputs = chain(chain(nn.Embedding(50, 16), nn.Linear(16, 8))), (torch.randint(50, (2, 5)),)
    outcome = deploy("plugin", model, inputs, everywhere(DYNAMIC).set_module_name("0", DYNAMIC))
    assert outcome.float_layers == ["0.0"]
    assert "quantized_ops_lib" not in outcome.summary.libraries
    assert not deploy("own", model, inputs, DYNAMIC).float_layers


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(16, 16, 2, batch_first=True),
        lambda: nn.LSTM(16, 16, proj_size=8, bias=False),
        lambda: nn.GRU(16, 16, bidirectional=True),
        lambda: nn.RNN(16, 16),
    ],
)
@pytest.mark.slow
def test_recurrent_weights_are_quantized_under_a_dynamic_config(make):
    outcome = deploy("plugin", Net(lambda m, x: m.rnn(x), rnn=make()), (torch.randn(2, 2, 16),), DYNAMIC)
    assert outcome.sqnr > 33
    assert not outcome.summary.operators_outside
    assert not outcome.float_layers


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_recurrent_inputs_and_outputs_are_int8_under_a_static_config(kind):
    outcome = deploy("plugin", Net(lambda m, x: m.rnn(x)[0], rnn=kind(16, 16)), (torch.randn(2, 2, 16),))
    assert outcome.sqnr > 33
    assert sum("dequantize_per_tensor" in str(node.target) for node in outcome.graph.graph.nodes) == 2


def test_dropout_does_not_reach_the_program():
    outcome = deploy("plugin", chain(conv(), nn.Dropout(), nn.ReLU(), nn.Dropout2d(), conv()), images())
    assert outcome.is_one_delegate
    assert sum("Convert" in kernel for kernel in outcome.kernels) == 2


def test_a_branch_that_stays_closed_is_float_and_says_so():
    def forward(m, x):
        y = m.a(x)
        return m.c(torch.cond(y.sum() > 0, lambda t: m.b(t), lambda t: t.tanh(), (y,)))

    model = Net(forward, a=nn.Linear(16, 16), b=nn.Linear(16, 16), c=nn.Linear(16, 8))
    outcome = deploy("plugin", model, tokens())
    assert outcome.sqnr > 30
    assert any("control flow" in decision.reason for _, decision in decided_nodes(outcome.graph))
