"""What lowering must take, and the file that it writes."""

import tracemalloc
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import ExecutorchBackendConfig
from torch import nn
from torch.export import Dim

from tests.kit import DYNAMIC, Net, chain, least_sqnr, sqnr, tokens
from xnnquant import XNNPACKQuantizer, load_state, quantize
from xnnquant.graph import scratch
from xnnquant.runtime.flatbuffer import Table
from xnnquant.runtime.functional_form import functional
from xnnquant.runtime.lowering import lower
from xnnquant.runtime.partitioning import LeanXnnpackBackend
from xnnquant.runtime.summary import MethodSpec, TensorSpec, method_specs, summarize

Pair = namedtuple("Pair", "first second")


def test_namedtuples_go_in_and_come_out(tmp_path):
    model = Net(lambda m, x: Pair(m.fc(x.first), {"inner": Pair(x.second + 1, m.fc(x.second))}), fc=nn.Linear(8, 8))
    inputs = (Pair(*torch.randn(2, 4, 8)),)
    result = quantize(model, inputs, [inputs])
    result.save(tmp_path / "model.pte", etrecord=tmp_path / "record")
    result.save_state(tmp_path / "state")
    for each in (result, load_state(model, inputs, tmp_path / "state")):
        found, wanted = each(*inputs), model(*inputs)
        assert sqnr(wanted.first, found.first) > 35
        assert sqnr(wanted.second["inner"].second, found.second["inner"].second) > 35


def test_a_refused_operator_within_another_is_found():
    model, inputs = chain(nn.Linear(16, 16), nn.SELU(), nn.Linear(16, 8)), tokens()
    program = quantize(model, inputs, [inputs]).to_pte()
    assert summarize(program).operators_outside == {"aten::elu": 1}
    assert least_sqnr(model, program, [inputs]) > 33


def test_equal_sizes_stay_equal_where_export_needs_a_new_guard():
    def forward(m, x, y):
        torch._check(x.shape[1] == y.shape[1])
        return F.avg_pool1d(m.fc(x).mT, 2), m.fc(y)

    model, inputs, length = Net(forward, fc=nn.Linear(16, 8)), tokens() + tokens(), Dim.AUTO(max=16)
    result = quantize(model, inputs, [inputs], dynamic_shapes=(({1: length}, {1: length}),))
    x, y = (node.meta["val"] for node in result.export().graph.find_nodes(op="placeholder")[-2:])
    assert x.shape[1].node.expr == y.shape[1].node.expr
    assert least_sqnr(model, result.to_pte(), [inputs, tuple(torch.randn(2, 2, 16, 16))]) > 30
    spec = TensorSpec(torch.float32, (2, 16, 16), True, (0, 1, 2))
    assert method_specs(result.to_pte()) == {"forward": MethodSpec((spec, spec), 2)}


def exported(function, inputs):
    torch.manual_seed(0)
    return torch.export.export(Net(function, fc=nn.Linear(16, 16).requires_grad_(False), total=torch.ones(16)), inputs)


def test_the_short_way_gives_the_bytes_of_executorchs_own():
    def forward(m, x):
        rows = m.fc(x).transpose(0, 1).contiguous().transpose(1, 2).reshape(-1, 4).to(torch.float32).flatten()
        result = rows.narrow(0, 0, 16).to(torch.int32) + m.total * 2
        m.total.copy_(rows.narrow(0, 4, 16) + 1)
        return result

    untraced, short, own = (exported(forward, tokens()) for _ in range(3))
    assert functional(untraced) is untraced
    assert lower({"forward": short}).program == lower({"forward": own}, etrecord=True).program


def test_a_result_that_shares_the_states_memory_has_the_new_state():
    def forward(m, x):
        early = m.total[:4]
        m.total.copy_(m.total + x)
        return early

    program = functional(exported(forward, (torch.ones(16),)))
    assert program.module()(torch.ones(16)).tolist() == [2.0] * 4


def test_lowering_holds_one_copy_of_the_weights():
    model, inputs = chain(*(nn.Linear(1500, 1500, bias=False) for _ in range(4))), (torch.randn(2, 1500),)
    program = quantize(model, inputs, quantizer=XNNPACKQuantizer().set_global(DYNAMIC)).export()
    copy = LeanXnnpackBackend.copy_exported_program_for_preprocess(program, [])
    assert all(each.data_ptr() == copy.state_dict[path].data_ptr() for path, each in program.state_dict.items())
    lower({"forward": exported(lambda m, x: m.fc(x), tokens())})  # its imports would count
    tracemalloc.start()
    try:
        with scratch.in_use():
            content = lower({"forward": program}).program
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.8 * len(content)
    assert least_sqnr(model, content, [inputs]) > 33


@pytest.mark.parametrize("is_extracted", [True, False])
def test_segments_stay_in_the_order_of_their_offsets_when_one_is_shared(is_extracted):
    table, head = nn.Embedding(4100, 64), nn.Linear(64, 4100, bias=False)  # large enough for a stand-in
    head.weight = table.weight
    parts = {"table": table, "fc": nn.Linear(64, 64), "head": head, "total": torch.randn(64)}
    model = Net(lambda m, x: m.head(m.total.add_(m.fc(m.table(x))[0])[None]), **parts)
    data = [(torch.randint(1000, (4,)),) for _ in range(4)]
    config = ExecutorchBackendConfig(extract_delegate_segments=is_extracted)
    program = quantize(model, data[0], data).to_pte(backend_config=config)
    offsets = [segment.integer(0, "<Q") for segment in Table.root(program).tables(4)]
    assert offsets == sorted(offsets)
    assert len(program) < 1.4 * table.weight.numel()
    assert least_sqnr(model, program, data) > 30
