"""torchao's numeric debugger pairs the nodes of a converted graph with the float graph's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import xnnquant
from tests.kit import DYNAMIC, STATIC, Net, calibrate, conv, everywhere, images


def forward(m, x):
    x = torch.cat([m.a(x) * 3 + 1, m.b(x)], 1).relu()
    x = F.hardsigmoid(m.c(x)).flatten(2).transpose(1, 2)[:, :3].contiguous()
    x = m.base(x) + m.up(m.down(x)) * 4
    x = F.scaled_dot_product_attention(*m.rnn(x)[0].chunk(3, -1))
    return m.head(x)


def logged(graph, inputs):
    return pt2e.extract_results_from_loggers(calibrate(pt2e.prepare_for_propagation_comparison(graph), inputs))


@pytest.mark.parametrize(("flow", "chosen"), [("plugin", STATIC), ("plugin", DYNAMIC), ("own", STATIC)])
def test_each_pair_holds_the_same_tensor(flow, chosen):
    linears = {"base": nn.Linear(4, 4), "down": nn.Linear(4, 2), "up": nn.Linear(2, 4), "head": nn.Linear(4, 4)}
    model = Net(forward, a=conv(), b=conv(), c=conv(8), rnn=nn.GRU(4, 12, batch_first=True), **linears)
    program = torch.export.export(model, inputs := images())
    if flow == "own":
        plain = xnnquant.Recovery(equalize=False, smooth=False)
        converted = xnnquant.quantize(program, inputs, [inputs], quantizer=everywhere(chosen), recovery=plain).module
    else:
        converted = convert_pt2e(calibrate(prepare_pt2e(program.module(), everywhere(chosen)), inputs))
    calls = [node for node in converted.graph.nodes if node.op == "call_function"]
    assert [node for node in calls if not (node.meta.get("from_node") and node.meta.get("nn_module_stack"))] == []
    pairs = pt2e.compare_results(logged(program.module(), inputs), logged(converted, inputs)).values()
    found = {pair.ref_node_name: pair.results[0].sqnr for pair in pairs}
    assert {"add", "relu", "hardsigmoid", "add_1", "scaled_dot_product_attention", "linear_3"} <= found.keys()
    assert not {name: db for name, db in found.items() if isinstance(db, torch.Tensor) and db < 20}
