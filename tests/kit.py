"""Tiny models, and both flows from a model to the real runtime."""

import copy
import itertools
import os
from dataclasses import dataclass

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torch.utils._pytree import tree_leaves
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import xnnquant
from xnnquant import XNNPACKQuantizer
from xnnquant import get_symmetric_quantization_config as config
from xnnquant.annotation.planning.decisions import decided_nodes
from xnnquant.runtime.loading import profile
from xnnquant.runtime.releases import OLDEST_TRIED
from xnnquant.runtime.summary import summarize
from xnnquant.runtime.targets import HOST, Call
from xnnquant.runtime.targets.host import Host

STATIC = config(is_per_channel=True)
PER_TENSOR = config()
DYNAMIC = config(is_per_channel=True, is_dynamic=True)
QAT = config(is_per_channel=True, is_qat=True)
FOUR_BIT = config(is_per_channel=True, is_dynamic=True, weight_qmin=-8, weight_qmax=7)
GROUPED = config(is_per_channel=True, is_dynamic=True, weight_qmin=-8, weight_qmax=7, group_size=32)
STATIC_FOUR_BIT = config(is_per_channel=True, weight_qmin=-8, weight_qmax=7)

TARGETS = [HOST]  # and the processors of pytest's --arm option, and the runtime of --oldest


class OldestRuntime:
    """A target for each program that is said to load on ExecuTorch 1.4.1. The others run on the installed one."""

    def __init__(self, folder):
        self.host = Host(os.path.abspath(folder))
        self.name = self.host.name

    def run(self, program, calls, **options):
        is_said_to_load = summarize(program).oldest_runtime == OLDEST_TRIED
        return (self.host if is_said_to_load else HOST).run(program, calls, **options)


class Net(nn.Module):
    """Named parts, and a function forward(self, *inputs). It starts in eval mode."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


class OneInputNet(Net):
    """For dynamic shapes, which export would want nested once more for `*inputs`."""

    def forward(self, x):
        return self.function(self, x)


def chain(*layers):
    return nn.Sequential(*layers).eval()


def conv(inputs=4, outputs=4, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, **{"padding": kernel // 2, **options})


def norm(channels=4, kind=nn.BatchNorm2d, **options):
    module = kind(channels, **options)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(*((0.5, 2) if name in ("weight", "running_var") else (-0.5, 0.5)))
    return module


def between_convs(function, channels=4):
    return Net(lambda m, x: m.last(function(m.first(x))), first=conv(), last=conv(channels, 4, 1))


def mlp(*widths):
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise(widths)]
    return chain(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])


def images(batch=2, channels=4, size=8):
    return (torch.randn(batch, channels, size, size),)


def tokens(width=16):
    return (torch.randn(2, 6, width),)


def draws(*shape, count=8):
    return [(torch.randn(shape),) for _ in range(count)]


def everywhere(chosen, **options):
    return XNNPACKQuantizer(**options).set_global(chosen)


def exported(model, inputs, **options):
    return torch.export.export(model, inputs, **options).module()


def sqnr(expected, actual):
    expected, actual = expected.detach().double(), actual.detach().double()
    return float(20 * torch.log10(expected.norm() / (expected - actual).norm().clamp(min=1e-30)))


def lower(module, inputs, **options):
    """With the unmodified partitioner, as a user's export script does."""
    program = torch.export.export(module, inputs, **options)
    return bytes(to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer)


def run(program, inputs, method="forward"):
    return HOST.run(program, [Call(method, list(inputs))])[0]


def least_sqnr(model, program, samples):
    """Of any output of any call on any target, against a copy of the model. The calls run in order, on one load."""
    model = copy.deepcopy(model)
    with torch.no_grad():
        expected = [copy.deepcopy(tree_leaves(model(*copy.deepcopy(sample)))) for sample in samples]
    found = []
    for target in TARGETS:
        results = target.run(program, [Call("forward", list(sample)) for sample in samples])
        for wanted, outputs in zip(expected, results, strict=True):
            actual = outputs[-len(wanted) :]
            assert [(t.dtype, t.shape) for t in actual] == [(t.dtype, t.shape) for t in wanted]
            found += map(sqnr, wanted, actual)
    return float(torch.tensor(found).min())  # unlike Python's, it keeps a NaN


def layers_outside(program):
    """The kernels of layers, and of their rounding, that run outside the delegate."""
    outside = summarize(program).operators_outside
    return [name for name in outside if any(word in name for word in ("conv", "mm", "quantize_"))]


def calibrate(prepared, *samples):
    with torch.no_grad():
        for sample in samples:
            prepared(*sample)
    return prepared


def plugin_convert(model, inputs, quantizer, **options):
    return convert_pt2e(calibrate(prepare_pt2e(exported(model, inputs, **options), quantizer), inputs))


def precisions(graph):
    return {decision.name: decision.precision for _, decision in decided_nodes(graph)}


def assert_same_state(model, before):
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@dataclass
class Outcome:
    graph: torch.fx.GraphModule
    program: bytes
    inputs: tuple
    sqnr: float  # of the program's worst output, against the float model

    @property
    def summary(self):
        return summarize(self.program)

    @property
    def is_one_delegate(self):
        return self.summary.delegates == 1 and not self.summary.operators_outside

    @property
    def kernels(self):
        """The names of the kernels that the runtime ran."""
        return [name for name, _ in profile(self.program, list(self.inputs), runs=1)]

    @property
    def float_layers(self):
        return [d.name for _, d in decided_nodes(self.graph) if d.weight and d.precision.startswith("float")]


def judge(graph, program, model, inputs):
    outcome = Outcome(graph, program, inputs, least_sqnr(model, program, [inputs]))
    stranded = [name for name in outcome.summary.operators_outside if "quantize_" in name or "qparams" in name]
    assert not stranded
    return outcome


def operators(graph):
    return [node.target for node in graph.graph.nodes if node.op == "call_function"]


def deploy_in_both_flows(model, inputs):
    """Lowering takes seconds, so the own flow is only simulated where it has the same operators as the other."""
    plugin = deploy("plugin", model, inputs)
    own = xnnquant.quantize(model, inputs, [inputs], quantizer=everywhere(STATIC))
    if operators(own.module) != operators(plugin.graph):
        return plugin, judge(own.module, own.to_pte(), model, inputs)
    simulated = min(map(sqnr, tree_leaves(model(*inputs)), tree_leaves(own.module(*inputs))))
    return plugin, Outcome(own.module, plugin.program, inputs, simulated)


def program_of(flow, model, samples, quantizer=STATIC, dynamic_shapes=None):
    """The program for a model that is calibrated on several samples, of which the first is the example."""
    quantizer = quantizer if hasattr(quantizer, "annotate") else everywhere(quantizer)
    if flow == "own":
        return xnnquant.quantize(
            model, samples[0], samples, quantizer=quantizer, dynamic_shapes=dynamic_shapes
        ).to_pte()
    prepared = prepare_pt2e(exported(model, samples[0], dynamic_shapes=dynamic_shapes), quantizer)
    return lower(convert_pt2e(calibrate(prepared, *samples)), samples[0], dynamic_shapes=dynamic_shapes)


def deploy(flow, model, inputs, quantizer=STATIC, dynamic_shapes=None):
    """Quantize, lower and run. In either flow, the model must come through unchanged."""
    quantizer = quantizer if hasattr(quantizer, "annotate") else everywhere(quantizer)
    twin = copy.deepcopy(model)
    if flow == "own":
        result = xnnquant.quantize(model, inputs, [inputs], quantizer=quantizer, dynamic_shapes=dynamic_shapes)
        graph, program = result.module, result.to_pte()
    else:
        graph = plugin_convert(model, inputs, quantizer, dynamic_shapes=dynamic_shapes)
        program = lower(graph, inputs, dynamic_shapes=dynamic_shapes)
    assert_same_state(model, twin.state_dict())
    return judge(graph, program, twin, inputs)
