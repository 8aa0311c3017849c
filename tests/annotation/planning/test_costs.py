"""The estimate of work, without an emulator. tests/runtime/test_instruction_counts.py holds it to real counts."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.kit import DYNAMIC, STATIC, OneInputNet, chain, everywhere
from xnnquant.annotation import pipeline
from xnnquant.annotation.planning.costs import conversion_work, graph_amounts, graph_work, work_of
from xnnquant.api.options import checked_settings
from xnnquant.capture.exporting import capture
from xnnquant.config.precisions import FLOAT16, FLOAT32
from xnnquant.config.schemes import read_config
from xnnquant.graph.layers import layers
from xnnquant.graph.nodes import operator_name

MAP = (torch.randn(1, 64, 28, 28),)


def planned(model, inputs, quantizer=None):
    graph = capture(model.eval(), inputs).graph
    pipeline.plan(checked_settings(quantizer or everywhere(STATIC), None), [graph])
    return graph


def work_by_operator(graph):
    return {operator_name(node.target): work for node, work in graph_work(graph, "phone").items()}


def test_the_precisions_of_a_conv_rank_as_on_a_phone_and_float16_loses_on_x86():
    (layer,) = layers(planned(nn.Conv2d(64, 512, 1), MAP))
    precisions = read_config(STATIC), read_config(DYNAMIC), FLOAT16, FLOAT32
    static, dynamic, half, single = (work_of(layer.node, each, "phone") for each in precisions)
    assert static < dynamic < half < single
    assert half == pytest.approx(single / 2, rel=0.15)
    assert work_of(layer.node, FLOAT16, "x86") > work_of(layer.node, FLOAT32, "x86")


def test_a_conversion_from_int8_to_float16_leads_through_float32():
    (layer,) = layers(planned(nn.Conv2d(64, 8, 1), MAP))
    first = conversion_work(layer.node, torch.int8, torch.float32, "phone")
    second = conversion_work(layer.node, torch.float32, torch.float16, "phone")
    assert min(first, second) > 0
    assert conversion_work(layer.node, torch.int8, torch.float16, "phone") == pytest.approx(first + second)
    assert conversion_work(layer.node, torch.int8, torch.int8, "phone") == 0


def test_a_planned_graph_counts_its_float16_with_the_casts():
    graph = planned(chain(nn.Linear(256, 256)), (torch.randn(60, 256),), everywhere(torch.float16))
    in_half = sum(graph_work(graph, "phone").values())
    assert 0.5 < in_half / sum(graph_work(graph, "phone", in_float32=True).values()) < 0.6


def test_a_fused_activation_is_free_and_a_static_silu_is_one_table():
    model = chain(nn.Conv2d(64, 64, 1), nn.ReLU(), nn.Conv2d(64, 64, 1), nn.SiLU(), nn.Conv2d(64, 64, 1))
    work = work_by_operator(planned(model, MAP))
    assert work["relu"] == work["mul"] == 0
    assert 0 < work["sigmoid"] < MAP[0].numel()


def test_a_float_layer_between_static_ones_pays_for_two_conversions():
    model = chain(*(nn.Conv2d(64, 64, 1) for _ in range(3)))
    graph = planned(model, MAP, everywhere(STATIC).set_module_name("1", None))
    _, middle, last = (layer.node for layer in layers(graph))
    work = graph_work(graph, "phone")
    entering = conversion_work(middle, torch.int8, torch.float32, "phone")
    leaving = conversion_work(middle, torch.float32, torch.int8, "phone")
    assert work[middle] == pytest.approx(work_of(middle, FLOAT32, "phone") + entering)
    assert work[last] == pytest.approx(work_of(last, read_config(STATIC), "phone") + leaving)


@pytest.mark.parametrize(("layout", "transposes"), [(torch.contiguous_format, 2), (torch.channels_last, 0)])
def test_a_feature_map_is_transposed_only_where_it_enters_and_leaves(layout, transposes):
    graph = planned(chain(nn.Conv2d(64, 8, 1), nn.Conv2d(8, 8, 3)), (MAP[0].contiguous(memory_format=layout),))
    amounts = sum(graph_amounts(graph).values(), Counter())
    assert amounts["int8 transpose: calls"] + amounts["float32 transpose: calls"] == transposes


@pytest.mark.parametrize("chosen", [STATIC, DYNAMIC])
def test_a_converted_graph_costs_what_its_plan_did(chosen):
    model = OneInputNet(lambda m, x: m.b(F.hardswish(m.a(x)) + x), a=nn.Conv2d(64, 64, 3, 1, 1), b=nn.Conv2d(64, 8, 1))
    graph = planned(model, MAP, everywhere(chosen))
    expected = sum(graph_work(graph, "phone").values())
    observed = pipeline.observe(checked_settings(everywhere(chosen), None), graph)
    observed(*MAP)
    assert sum(graph_work(pipeline.convert(observed), "phone").values()) == pytest.approx(expected, rel=0.01)


def test_a_branch_counts_as_its_dearer_side():
    model = OneInputNet(lambda m, x: torch.cond(x.sum() > 0, torch.sigmoid, torch.neg, (x,)))
    work = work_by_operator(planned(model, MAP))
    assert work["cond"] == pytest.approx(sum(work_by_operator(planned(nn.Sigmoid(), MAP)).values()), rel=0.2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum().softmax(0).permute(()),
        lambda x: x[:, :0].permute(0, 2, 1, 3).softmax(-1) + 1,
        lambda x: x[0, 0, 0] @ x[0, 0, 0],
        lambda x: F.conv2d(x[0], x),
        lambda x: F.embedding_bag((x[0, 0] > 0).long(), x[0, 0]),
        lambda x: x[x > 0].exp(),
        lambda x: x.topk(2),
        lambda x: x.double().exp(),
    ],
)
def test_odd_shapes_and_types_have_a_price(function):
    graph = planned(OneInputNet(lambda _, x: function(x)), (torch.randn(1, 4, 8, 8),))
    assert 0 < sum(graph_work(graph, "phone").values()) < 1e5
