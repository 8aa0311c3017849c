"""Never silently wrong, on random graphs. CONTRIBUTING.md has the command for a long run."""

import copy
import os
import re

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from torch.utils._pytree import tree_leaves
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import xnnquant
from tests.kit import assert_same_state, calibrate, exported, lower, run
from tests.random_graphs import GRAPHS, build
from xnnquant.backend.lowering import kernel_kind
from xnnquant.backend.program import summarize
from xnnquant.backend.runtime import profile
from xnnquant.errors import quietly
from xnnquant.flow.verification import disagreement
from xnnquant.planning.decisions import decided_nodes

WITH_WEIGHTED_KERNEL = re.compile("linear|conv|.*avg_pool")


def own_flow(model, inputs, shapes, quantizer, everything):
    if everything == "qat":
        prepared = xnnquant.prepare_qat(model, inputs, quantizer, dynamic_shapes=shapes)
        result = xnnquant.convert(calibrate(prepared.train(), inputs))
    else:
        quantizer = None if everything == "automatic" else quantizer
        result = xnnquant.quantize(model, inputs, [inputs], quantizer=quantizer, dynamic_shapes=shapes)
    return result._evidence.reference, result.module, result.to_pte(), result.report.layers


def plugin_flow(model, inputs, shapes, quantizer, everything):
    graph, other = (exported(model, inputs, dynamic_shapes=shapes) for _ in range(2))
    prepare = prepare_qat_pt2e if everything == "qat" else prepare_pt2e
    converted = convert_pt2e(calibrate(prepare(graph, quantizer), inputs))
    decisions = [decision for _, decision in decided_nodes(converted)]
    program = lower(converted, inputs, dynamic_shapes=shapes)
    return quantizer.transform_for_annotation(other), converted, program, decisions


@torch.no_grad()
@quietly()
def check(flow, graph):
    model, inputs, shapes, quantizer = build(**graph)
    before, expected = copy.deepcopy(model.state_dict()), tree_leaves(model(*inputs))
    quantize = own_flow if flow == "own" else plugin_flow
    rewritten, converted, program, rows = quantize(model, inputs, shapes, quantizer, graph.get("everything"))

    precise = tree_leaves(copy.deepcopy(model).double()(inputs[0].double()))
    for exact, plain, after in zip(precise, expected, tree_leaves(rewritten(*inputs)), strict=True):
        assert torch.dist(after.double(), exact) <= 1e-3 * exact.norm() + 100 * torch.dist(plain.double(), exact) + 1e-9
    for outputs in zip(run(program, inputs), tree_leaves(converted(*inputs)), expected, strict=True):
        assert not (fault := disagreement(*outputs)), fault
    stranded = [name for name in summarize(program).operators_outside if name.startswith(("quantized", "torchao"))]
    assert not stranded, stranded
    reported = [row.name for row in rows if WITH_WEIGHTED_KERNEL.match(row.operator) and "int" in row.precision]
    ran = [name for name, _ in profile(program, list(inputs), runs=1) if kernel_kind(name) == "layer" and ", Q" in name]
    assert len(reported) == len(ran), (reported, ran)
    assert_same_state(model, before)
    return converted


def runs_in_float(graph):
    """The promise covers only the models that ExecuTorch runs correctly without any quantizer."""
    model, inputs, shapes, _ = build(**graph)
    try:
        outputs = run(lower(model, inputs, dynamic_shapes=shapes), inputs)
        torch.testing.assert_close(outputs, tree_leaves(model(*inputs)), rtol=1e-2, atol=1e-3)
    except Exception:
        return False
    return True


FOUND = {
    "a float conv with uneven padding after int8": {"shape": (2, 1, 4, 4), "steps": [("same", 0, "float")]},
    "a float 1-D conv after int8": {
        "steps": [("conv1d", 0, "float"), ("linear", 0, None), ("transposed conv1d", 0, "float")]
    },
    "a dynamic linear with one input": {"shape": (1, 1, 4, 7), "steps": [("token linear", 0, "dynamic")]},
    "a dynamic linear on a feature map": {"steps": [("linear", 0, "dynamic")]},
    "a dynamic conv after int8": {"steps": [("linear", 0, None), ("conv", 0, "dynamic")]},
    "a float permute that undoes an int8 one": {
        "steps": [("channels last", 0, None), ("replicated", 0, None), ("replicated", 0, None)],
        "twist": "variable sizes",
    },
    "a 4-bit linear of odd width, on three rows": {"shape": (1, 3, 1, 7), "steps": [("linear", 0, "4-bit")]},
}


@pytest.mark.parametrize("fault", FOUND)
def test_graphs_that_once_failed(fault):
    check("plugin", FOUND[fault])


@pytest.mark.parametrize("flow", ["plugin", "own"])
def test_random_graphs(flow):
    @seed(f"{flow} {os.environ.get('XNNQUANT_SEED', '')}")
    @settings(
        max_examples=int(os.environ.get("XNNQUANT_GRAPHS", 5)),
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # each example takes seconds to lower, too long for shrinking
    )
    @given(GRAPHS)
    def holds(graph):
        try:
            check(flow, graph)
        except Exception:
            assume(runs_in_float(graph))
            raise

    holds()
