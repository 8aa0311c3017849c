"""The model of float16's error, against the kernels of an Arm processor that adds in float16."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xnnquant
from tests.kit import TARGETS, Net, conv, everywhere, sqnr
from xnnquant.engine.calibration.half_noise import half_noise
from xnnquant.graph.running import watch
from xnnquant.runtime.targets import Call

TOLERANCE_DB = 3


def feature_map(channels, size):
    return torch.randn(1, channels, size, size).relu()


def operators_with_inputs():
    randn = torch.randn
    functions = (torch.sigmoid, F.silu, F.hardswish, torch.tanh, F.gelu, torch.relu)
    return {
        "pointwise": (conv(256, 32, 1), [feature_map(256, 6)]),
        "conv": (conv(64, 16), [feature_map(64, 8)]),
        "depthwise": (conv(32, 32, groups=32), [feature_map(32, 8)]),
        "linear": (nn.Linear(2048, 64), [randn(8, 2048)]),
        "one_row": (nn.Linear(512, 256), [randn(1, 512)]),
        "mean": (lambda x: x.mean((2, 3), keepdim=True), [100 * feature_map(64, 50)]),
        "scores": (torch.bmm, [randn(2, 32, 64), randn(2, 64, 32)]),
        "flat_average": (torch.bmm, [randn(1, 16, 1000).softmax(-1), 1 + randn(1, 1000, 32)]),
        "sharp_average": (torch.bmm, [(3 * randn(1, 16, 1000)).softmax(-1), 1 + randn(1, 1000, 32)]),
        "softmax": (lambda x: x.softmax(-1), [randn(64, 64)]),
        "sharp_softmax": (lambda x: x.softmax(-1), [5 * randn(64, 200)]),
        "add": (torch.add, [randn(4096), randn(4096)]),
        "mul": (torch.mul, [randn(4096), randn(4096)]),
        "small_mul": (torch.mul, [0.04 * randn(4096), 0.04 * randn(4096)]),
        **{function.__name__: (function, [2 * randn(4096)]) for function in functions},
    }


@pytest.mark.arm
def test_the_modelled_error_is_that_of_the_kernels():
    targets = [target for target in TARGETS if target.name.startswith(("cortex-a76", "max"))]
    if not targets:
        pytest.skip("needs a processor that computes in float16")
    cases = operators_with_inputs()

    def forward(_, *inputs):
        remaining = iter(inputs)
        return [function(*(next(remaining) for _ in own)) for function, own in cases.values()]

    model = Net(forward, **{name: each for name, (each, _) in cases.items() if isinstance(each, nn.Module)})
    inputs = tuple(tensor for _, own in cases.values() for tensor in own)
    result = xnnquant.quantize(model, inputs, [inputs], quantizer=everywhere(torch.float16))
    graph, by_name = result._program.float_graphs["forward"], {}
    watch(graph, inputs, by_name.__setitem__)
    values = {node: by_name[node.name].detach() for node in graph.graph.nodes if node.op != "output"}
    for target in targets:
        (outputs,) = target.run(result.to_pte(), [Call("forward", list(inputs))])
        misses = {}
        for name, node, actual in zip(cases, graph.graph.output_node().args[0], outputs, strict=True):
            modelled = sqnr(values[node], values[node] + half_noise(node, values).sqrt())
            misses[name] = round(modelled - sqnr(values[node], actual), 1)
        assert max(map(abs, misses.values())) < TOLERANCE_DB, misses
