"""Never silently wrong, on random graphs. For a long run: XNNQUANT_GRAPHS=500 XNNQUANT_SEED=1 pytest this file."""

import copy
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from torch.utils._pytree import tree_leaves

import xnnquant
from tests.kit import assert_same_state, exported, lower, plugin_convert, run
from tests.random_graphs import GRAPHS, build
from xnnquant.analysis.weights import weight_at
from xnnquant.backend.program import summarize
from xnnquant.errors import quietly
from xnnquant.flow.verification import disagreement
from xnnquant.planning.decisions import decided_nodes


@torch.no_grad()
@quietly()
def check(flow, graph):
    model, inputs, quantizer = build(**graph)
    before, expected = copy.deepcopy(model.state_dict()), tree_leaves(model(*inputs))
    if flow == "own":
        result = xnnquant.quantize(model, inputs, [inputs], quantizer=quantizer)
        rewritten, converted, program = result._evidence.reference, result.module, result.to_pte(verify=False)
    else:
        rewritten = quantizer.transform_for_annotation(exported(model, inputs))
        converted = plugin_convert(model, inputs, quantizer)
        program = lower(converted, inputs)
    precise = tree_leaves(copy.deepcopy(model).double()(inputs[0].double()))
    for exact, plain, after in zip(precise, expected, tree_leaves(rewritten(*inputs)), strict=True):
        assert torch.dist(after.double(), exact) <= 1e-3 * exact.norm() + 100 * torch.dist(plain.double(), exact) + 1e-9
    for outputs in zip(run(program, inputs), tree_leaves(converted(*inputs)), expected, strict=True):
        assert not disagreement(*outputs)
    assert not [name for name in summarize(program).operators_outside if name.startswith(("quantized", "torchao"))]
    for node, decision in decided_nodes(converted):
        if decision.operator in ("linear", "conv2d", "conv_transpose"):
            assert (weight_at(converted, node) is None) == (decision.precision == "float")
    assert_same_state(model, before)


FOUND = {
    "a float conv with uneven padding read int8": {
        "shape": (2, 1, 4, 4),
        "everything": "per tensor",
        "steps": [("same", 0, "float")],
        "also_returns": 0,
    },
}


@pytest.mark.parametrize("flow", ["plugin", "own"])
@pytest.mark.parametrize("fault", FOUND)
def test_graphs_that_once_failed(flow, fault):
    check(flow, FOUND[fault])


@pytest.mark.parametrize("flow", ["plugin", "own"])
def test_random_graphs(flow):
    @seed(f"{flow} {os.environ.get('XNNQUANT_SEED', '')}")
    @settings(
        max_examples=int(os.environ.get("XNNQUANT_GRAPHS", 8)),
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # each example takes seconds to lower, too long for shrinking
    )
    @given(GRAPHS)
    def holds(graph):
        check(flow, graph)

    holds()
