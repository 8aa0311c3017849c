"""The report after `convert_pt2e`."""

import copy
import io
import json
import pickle

import pytest
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as stock
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer.composable_quantizer import ComposableQuantizer

import xnnquant
from tests.kit import DYNAMIC, QAT, STATIC, Net, OneInputNet, calibrate, chain, conv, draws, everywhere, mlp, norm, sqnr
from xnnquant import CalibrationError, ModelError, XNNPACKQuantizer


def prepared_graph(model, example, quantizer, **options):
    graph = torch.export.export(model, example, **options).module(check_guards=False)
    return xnnquant.prepare_pt2e(graph, quantizer)


def converted_graph(model, samples, quantizer=None, **options):
    prepared = prepared_graph(model, samples[0], quantizer or everywhere(STATIC), **options)
    return convert_pt2e(calibrate(prepared, *samples))


def accuracy(model, converted, samples):
    return sqnr(*(torch.cat([run(*each) for each in samples]) for run in (model, converted)))


def uneven():
    model = chain(conv(), nn.ReLU(), conv(groups=4), nn.ReLU(), conv(kernel=1))
    factors = torch.tensor([0.05, 1, 8, 0.3])
    model[0].weight.data *= factors.view(4, 1, 1, 1)
    model[0].bias.data *= factors
    model[2].weight.data /= factors.view(4, 1, 1, 1)
    return model


def test_it_has_the_techniques_the_held_out_accuracy_and_the_worst_layers_of_quantize():
    model, samples = uneven(), draws(1, 4, 8, 8, count=32)
    report = xnnquant.report(converted_graph(model, samples))
    own = xnnquant.quantize(model, samples[0], samples, quantizer=everywhere(STATIC)).report
    assert report.recovery == own.recovery and any("equalization" in gain.technique for gain in report.recovery)
    (output,) = report.outputs
    assert output.is_held_out and output.unseen == own.outputs[0].unseen > 0
    assert output.sqnr == pytest.approx(own.outputs[0].sqnr, abs=0.3)
    assert [row.name for row in report.layers] == [row.name for row in own.layers]
    assert report.layers[0].own_sqnr == pytest.approx(own.layers[0].own_sqnr, abs=0.1)
    assert "equalization" in repr(report) and json.loads(report.to_json())["program"] is None


def test_validation_samples_of_any_size_are_measured():
    model, samples = OneInputNet(lambda m, x: m.body(x), body=mlp(8, 8, 4)), draws(4, 8)
    converted = converted_graph(model, samples, dynamic_shapes=({0: torch.export.Dim("batch")},))
    unseen = draws(9, 8, count=5)
    (output,) = xnnquant.report(converted, unseen).outputs
    assert (output.basis, output.samples) == ("validation", 5)
    assert output.sqnr == pytest.approx(accuracy(model, converted, unseen), abs=1.5)
    with pytest.raises(CalibrationError, match="alidation sample 0"):
        xnnquant.report(converted, draws(9, 7))


def remembering(m, x):
    change = x - m.last
    m.last.copy_(x)
    return m.body(change)


def beside_stock():
    theirs = stock.XNNPACKQuantizer().set_module_name("2", stock.get_symmetric_quantization_config())
    return ComposableQuantizer([XNNPACKQuantizer().set_module_name("0", STATIC), theirs])


@pytest.mark.parametrize("case", ["state", "float16", "composed", "automatic"])
def test_other_scripts_get_it_too(case):
    model = Net(remembering, body=mlp(8, 8, 4), last=torch.ones(2, 8)) if case == "state" else mlp(8, 8, 4)
    samples = draws(2, 8, count=16)
    if case == "float16":
        model, samples = model.half(), [(x.half(),) for (x,) in samples]
    quantizers = {"composed": beside_stock(), "automatic": XNNPACKQuantizer.automatic()}
    converted = converted_graph(model, samples, quantizers.get(case))
    converted(*samples[0])
    report = xnnquant.report(converted)
    assert 25 < report.outputs[0].sqnr < 60
    assert 25 < report.layers[0].own_sqnr < 60


def test_without_kept_samples_it_asks_for_some():
    model, samples = chain(conv(), norm(), nn.ReLU(), nn.Dropout(), conv()).train(), draws(2, 4, 8, 8)
    prepared = prepare_qat_pt2e(torch.export.export(model, samples[0]).module(), everywhere(QAT))
    converted = convert_pt2e(calibrate(prepared, *samples))
    report = xnnquant.report(converted)
    assert not report.outputs and "validation=" in report.notes[0] and report.layers[0].precision == "static int8"
    assert 20 < xnnquant.report(converted, samples).outputs[0].sqnr < 60


def test_a_result_from_a_checkpoint_is_measured_on_validation_samples():
    model, samples = mlp(8, 8, 4), draws(2, 8, count=16)
    fresh = prepared_graph(model, samples[0], everywhere(STATIC))
    fresh.load_state_dict(calibrate(prepared_graph(model, samples[0], everywhere(STATIC)), *samples).state_dict())
    report = xnnquant.report(convert_pt2e(fresh), samples)
    assert 25 < report.outputs[0].sqnr < 60 and "state_dict" in report.notes[-1]


def test_nothing_that_is_written_has_a_sample():
    samples = draws(2, 8, count=16)
    converted = copy.deepcopy(converted_graph(mlp(8, 8, 4), samples, everywhere(DYNAMIC)))
    program, state = io.BytesIO(), io.BytesIO()
    torch.export.save(torch.export.export(converted, (torch.zeros(2, 8),)), program)
    torch.save(converted.state_dict(), state)
    meta = pickle.dumps(converted.meta)
    for content in (program.getvalue(), state.getvalue(), meta, pickle.dumps(xnnquant.report(converted))):
        assert not any(x.numpy().tobytes()[:32] in content for (x,) in samples)
    converted.meta = pickle.loads(meta)
    with pytest.raises(ModelError, match="before any pickling"):
        xnnquant.report(converted)


def test_a_graph_that_is_not_converted_is_refused():
    (example,) = draws(2, 8, count=1)
    for graph in (mlp(8, 4), prepared_graph(mlp(8, 4), example, everywhere(STATIC))):
        with pytest.raises(ModelError, match="no record of a conversion"):
            xnnquant.report(graph)
