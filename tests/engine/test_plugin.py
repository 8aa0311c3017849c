"""With torchao's own prepare and convert, and the user's own loop, the engine gives what `quantize` gives."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import compare_results, extract_results_from_loggers, prepare_for_propagation_comparison
from torchao.quantization.pt2e.fake_quantize import disable_observer, enable_fake_quant
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import ComposableQuantizer

from tests.kit import (
    DYNAMIC,
    FOUR_BIT,
    PER_TENSOR,
    STATIC,
    Net,
    calibrate,
    chain,
    conv,
    draws,
    everywhere,
    exported,
    least_sqnr,
    lower,
    mlp,
    norm,
    program_of,
    sqnr,
)
from xnnquant import CalibrationError, FileFormatError, ModelError, XNNPACKQuantizer, XnnquantWarning
from xnnquant.annotation.observers.fake_quant import WeightFakeQuant
from xnnquant.config.recovery import PLAIN_ROUNDING
from xnnquant.errors import quietly


def uneven():
    model = chain(conv(3, 16, 1), nn.ReLU(), conv(16, 16, groups=16), nn.ReLU(), conv(16, 8, 1))
    factors = torch.logspace(-2, 2, 16)
    model[0].weight.data *= factors.view(-1, 1, 1, 1)
    model[0].bias.data *= factors
    model[2].weight.data /= factors.view(-1, 1, 1, 1)
    return model, draws(1, 3, 16, 16, count=24)


def correlated():
    mixing = torch.randn(8, 64)
    return mlp(64, 128, 64), [(torch.randn(32, 8) @ mixing + 0.3 * torch.randn(32, 64),) for _ in range(24)]


def in_raw_units():
    units = torch.tensor([5e4, 1, 1, 1, 30, 1, 1, 0.01])
    model = mlp(8, 32, 10)
    model[0].weight.data /= units
    return model, [(torch.randn(4, 8) * units,) for _ in range(24)]


def converted(model, samples, quantizer):
    return convert_pt2e(calibrate(prepare_pt2e(exported(model, samples[0]), quantizer), *samples))


def simulated(model, graph, samples):
    return sqnr(*(torch.cat([run(*sample) for sample in samples]) for run in (model, graph)))


@pytest.mark.parametrize(("make", "chosen"), [(uneven, STATIC), (uneven, PER_TENSOR), (correlated, FOUR_BIT)])
def test_it_is_as_accurate_as_quantize_and_has_the_switches(make, chosen):
    model, samples = make()
    own, plugin = (
        least_sqnr(model, program_of(flow, model, samples[4:], chosen), samples[:4]) for flow in ("own", "plugin")
    )
    assert plugin == pytest.approx(own, abs=0.5)
    with quietly():
        plain = converted(model, samples[4:], everywhere(chosen, recovery=PLAIN_ROUNDING))
    assert simulated(model, plain, samples[:4]) < plugin - 5


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_loop_may_run_in_any_mode_and_reuse_its_tensor(mode):
    model, samples = correlated()
    prepared, reused = prepare_pt2e(exported(model, samples[0]), everywhere(FOUR_BIT)), torch.empty(32, 64)
    with mode():
        for (x,) in samples:
            prepared(reused.copy_(x))
    assert torch.equal(convert_pt2e(prepared)(reused), converted(model, samples, everywhere(FOUR_BIT))(reused))


def test_memory_stays_bounded_and_the_converted_graph_holds_only_samples_for_its_report():
    prepared = prepare_pt2e(exported(mlp(4, 4), (torch.randn(1, 4),)), everywhere(STATIC))
    calibrate(prepared, *draws(1, 4, count=3000))
    kept = weakref.WeakSet(each.inputs[0] for each in prepared.input_recorder.collector.dataset().everything)
    assert 1000 < len(kept) < 1100
    graph = convert_pt2e(prepared)
    assert not any(node.op == "call_module" and "recorder" in node.target for node in graph.graph.nodes)
    gc.collect()
    assert len(kept) == 32


def prepare(model, samples, quantizer):
    """Of a copy, since loading into a prepared graph writes to its model's weights."""
    return prepare_pt2e(exported(copy.deepcopy(model), samples[0]), quantizer)


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file)


def with_other_weights(model):
    other = copy.deepcopy(model)
    for each in other.parameters():
        each.data.normal_(0, 0.01)
    return other


def weights_loaded_before(model, samples, quantizer):
    prepared = prepare(with_other_weights(model), samples, quantizer)
    prepared.load_state_dict(model.state_dict(), strict=False)
    return calibrate(prepared, *samples)


def weights_loaded_after(model, samples, quantizer):
    prepared = calibrate(prepare(with_other_weights(model), samples, quantizer), *samples)
    prepared.load_state_dict(model.state_dict(), strict=False)
    return prepared


def rounding_on_throughout(model, samples, quantizer):
    return calibrate(prepare(model, samples, quantizer).apply(enable_fake_quant), *samples)


def evaluated_with_rounding(model, samples, quantizer):
    prepared = calibrate(prepare(model, samples, quantizer), *samples)
    prepared.apply(enable_fake_quant).apply(disable_observer)
    prepared(100 * samples[0][0])
    return prepared


def weight_observers_off(model, samples, quantizer):
    prepared = prepare(model, samples, quantizer)
    for each in prepared.children():
        if isinstance(each, WeightFakeQuant):
            each.disable_observer()
    return calibrate(prepared, *samples)


def calibrated_when_compiled(model, samples, quantizer):
    prepared = prepare(model, samples, quantizer)
    calibrate(torch.compile(prepared, backend="eager"), *samples)
    return prepared


def deep_copy(model, samples, quantizer):
    half_done = calibrate(prepare(model, samples, quantizer), *samples[:12])
    return calibrate(copy.deepcopy(half_done), *samples[12:])


def own_state_dict(model, samples, quantizer):
    prepared = calibrate(prepare(model, samples, quantizer), *samples)
    prepared.load_state_dict(through_a_file(prepared.state_dict()))
    return prepared


def state_dict_in_a_new_graph(model, samples, quantizer):
    saved = deep_copy(model, samples, quantizer).state_dict()
    fresh = prepare(with_other_weights(model), samples, quantizer)
    fresh.load_state_dict(through_a_file(saved))
    return fresh


def state_dict_and_one_more_call(model, samples, quantizer):
    return calibrate(state_dict_in_a_new_graph(model, samples, quantizer), samples[0])


@pytest.mark.parametrize(
    "script",
    [
        weights_loaded_before,
        weights_loaded_after,
        rounding_on_throughout,
        evaluated_with_rounding,
        weight_observers_off,
        calibrated_when_compiled,
        deep_copy,
        own_state_dict,
        state_dict_in_a_new_graph,
        state_dict_and_one_more_call,
    ],
)
@pytest.mark.parametrize(("make", "chosen"), [(uneven, STATIC), (in_raw_units, DYNAMIC)])
def test_no_script_loses_a_technique(script, make, chosen):
    model, samples = make()
    usual = converted(model, samples, everywhere(chosen))
    graph = convert_pt2e(script(model, samples, everywhere(chosen)))
    assert simulated(model, graph, samples) > 28
    assert torch.equal(graph(*samples[0]), usual(*samples[0]))


@pytest.mark.parametrize("script", [weights_loaded_after, rounding_on_throughout, state_dict_in_a_new_graph])
def test_nor_does_one_whose_observers_must_stay(script):
    model, samples = correlated()
    usual = converted(model, samples, WithCallback().set_global(STATIC))
    graph = convert_pt2e(script(model, samples, WithCallback().set_global(STATIC)))
    assert simulated(model, graph, samples) == pytest.approx(simulated(model, usual, samples), abs=1)


def test_a_graph_from_a_prepared_state_dict_runs_on_the_runtime():
    model, samples = uneven()
    graph = convert_pt2e(state_dict_in_a_new_graph(model, samples, everywhere(STATIC)))
    assert least_sqnr(model, lower(graph, samples[0]), samples[:4]) > 30


def test_louder_samples_after_a_loaded_calibration_are_not_clipped():
    model, samples = uneven()
    louder = [(5 * x,) for (x,) in samples[:12]]
    prepared = calibrate(state_dict_in_a_new_graph(model, samples, everywhere(STATIC)), *louder)
    assert simulated(model, convert_pt2e(prepared), louder) > 30


@pytest.mark.parametrize("chosen", [STATIC, DYNAMIC])
def test_a_loaded_result_is_not_taken_for_other_weights(chosen):
    model, samples = correlated()
    prepared = state_dict_in_a_new_graph(model, samples, everywhere(chosen))
    model[2].weight.data *= -1
    prepared.load_state_dict(model.state_dict(), strict=False)
    with pytest.warns(XnnquantWarning, match="were left out"):
        assert simulated(model, convert_pt2e(prepared), samples) > 15


def test_calls_that_no_observer_saw_get_a_warning():
    model, samples = in_raw_units()
    prepared = calibrate(prepare(model, samples, everywhere(DYNAMIC)).apply(disable_observer), *samples)
    with pytest.warns(XnnquantWarning, match="with its observers on"):
        convert_pt2e(prepared)


def test_weights_that_trained_through_the_rounding_keep_it():
    model, samples = correlated()
    prepared = rounding_on_throughout(model, samples, everywhere(FOUR_BIT))
    prepared(*samples[0]).square().mean().backward()
    torch.optim.SGD(prepared.parameters(), lr=1e-3).step()
    trained = prepared(*samples[0])
    assert sqnr(trained, convert_pt2e(prepared)(*samples[0])) > 30


def test_float_weights_are_refused_where_a_norm_was_folded():
    model, samples = chain(conv(), norm(), nn.ReLU(), conv()), draws(1, 4, 8, 8)
    prepared = calibrate(prepare(model, samples, everywhere(STATIC)), *samples)
    with pytest.raises(ModelError, match=r"folded '1\.running_mean'.*Load them into the model"):
        prepared.load_state_dict(model.state_dict(), strict=False)
    assert simulated(model, convert_pt2e(prepared), samples) > 30


@pytest.mark.parametrize(("make", "chosen"), [(uneven, STATIC), (uneven, PER_TENSOR), (in_raw_units, DYNAMIC)])
def test_a_converted_state_dict_loads_into_a_graph_that_had_one_made_up_call(make, chosen):
    model, samples = make()
    saved = converted(model, samples, everywhere(chosen))
    with quietly():
        graph = converted(with_other_weights(model), [(torch.randn_like(samples[0][0]),)], everywhere(chosen))
    graph = copy.deepcopy(graph)
    graph.load_state_dict(through_a_file(saved.state_dict()))
    assert torch.equal(graph(*samples[1]), saved(*samples[1]))
    assert graph.state_dict().keys() == saved.state_dict().keys()
    if chosen is not PER_TENSOR:
        assert least_sqnr(model, lower(graph, samples[0]), samples[:4]) > 28


def test_a_converted_state_dict_loads_at_another_batch_size_only_if_its_graph_takes_that():
    layers, samples = mlp(8, 8, 4), draws(6, 8)
    saved, single = (converted(layers, each, everywhere(STATIC)) for each in (samples, draws(1, 8)))
    single.load_state_dict(saved.state_dict())
    torch.testing.assert_close(single(samples[0][0][:1]), saved(*samples[0])[:1])
    reshaping = Net(lambda m, x: m.layers(x).view(len(x), 2, 2), layers=layers)
    saved, single = (converted(reshaping, each, everywhere(STATIC)) for each in (samples, draws(1, 8)))
    with pytest.raises(FileFormatError, match=r"inputs torch.float32 \[6, 8\].*torch.export.save"):
        single.load_state_dict(saved.state_dict())


def test_a_converted_state_dict_of_another_model_or_without_its_graph_is_noticed():
    samples = draws(2, 8)
    graph, other = (converted(mlp(8, width, 4), samples, everywhere(STATIC)) for width in (8, 16))
    with pytest.raises(FileFormatError, match="another model"):
        graph.load_state_dict(other.state_dict())
    tensors_alone = {key: each for key, each in graph.state_dict().items() if key != "xnnquant_graph"}
    with pytest.warns(XnnquantWarning, match="lacks the scales"):
        graph.load_state_dict(tensors_alone)


def test_a_model_with_state_gets_the_techniques_and_starts_afresh():
    body, samples = correlated()
    model = Net(lambda m, x: m.body(m.level.mul_(0.5).add_(x)), body=body, level=torch.ones(32, 64))
    plain, better = (
        least_sqnr(model, program_of("plugin", model, samples, everywhere(FOUR_BIT, recovery=each)), samples[:4])
        for each in (PLAIN_ROUNDING, None)
    )
    assert better > plain + 5


class WithCallback(XNNPACKQuantizer):
    def prepare_obs_or_fq_callback(self, model, observers):
        self.observers = observers


def beside_stock():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as stock

    last = stock.XNNPACKQuantizer().set_module_name("2", stock.get_symmetric_quantization_config(True, is_dynamic=True))
    return ComposableQuantizer([last, everywhere(FOUR_BIT)])


@pytest.mark.parametrize(
    "make",
    [
        lambda: ComposableQuantizer([XNNPACKQuantizer().set_module_name("2", DYNAMIC), everywhere(FOUR_BIT)]),
        beside_stock,
        lambda: WithCallback().set_global(FOUR_BIT),
    ],
    ids=["composed", "beside stock", "subclass"],
)
def test_other_hands_on_the_graph_keep_the_techniques(make):
    model, samples = correlated()
    plain = converted(model, samples, everywhere(FOUR_BIT, recovery=PLAIN_ROUNDING).set_module_name("2", DYNAMIC))
    program = lower(converted(model, samples, make()), samples[0])
    assert least_sqnr(model, program, samples[:4]) > simulated(model, plain, samples[:4]) + 3


def test_the_numeric_debugger_compares_only_what_still_means_the_same():
    model, samples = uneven()
    program = torch.export.export(model, samples[0])
    graph = convert_pt2e(calibrate(prepare_pt2e(program.module(), everywhere(STATIC)), *samples))
    loggers = [prepare_for_propagation_comparison(each) for each in (program.module(), graph)]
    found = compare_results(*(extract_results_from_loggers(calibrate(each, samples[0])) for each in loggers))
    assert found
    assert min(float(result.sqnr) for node in found.values() for result in node.results) > 25


def test_a_poor_result_gets_a_warning():
    model, samples = uneven()
    with pytest.warns(XnnquantWarning, match="is poor"):
        converted(model, samples, everywhere(PER_TENSOR, recovery=PLAIN_ROUNDING))


@pytest.mark.parametrize("chosen", [DYNAMIC, FOUR_BIT])
def test_a_float16_graph(chosen):
    model, samples = correlated()
    model, samples = model.half(), [(x.half(),) for (x,) in samples]
    assert least_sqnr(model, program_of("plugin", model, samples, chosen), samples[:2]) > 24


def test_a_loop_may_run_under_autocast_and_skip_a_batch_that_fails():
    model, samples = chain(conv(), nn.ReLU(), conv()), draws(1, 4, 8, 8)
    prepared = prepare_pt2e(torch.export.export(model, samples[0]).module(check_guards=False), everywhere(STATIC))
    with torch.autocast("cpu"):
        calibrate(prepared, *[(x.bfloat16(),) for (x,) in samples])
    with pytest.raises(RuntimeError, match="channels"):
        prepared(torch.randn(1, 3, 8, 8))
    assert sqnr(model(*samples[0]), convert_pt2e(prepared)(*samples[0])) > 25


def test_a_loaded_calibration_gives_no_range_to_an_input_that_never_varied():
    model, samples = Net(lambda m, x, mask: m.b(m.a(x) * mask), a=conv(), b=conv()), draws(1, 4, 8, 8)
    samples = [(x, torch.ones_like(x)) for (x,) in samples]
    calibrated, fresh, older = (prepare(model, samples, everywhere(STATIC)) for _ in range(3))
    state = calibrate(calibrated, *samples).state_dict()
    fresh.load_state_dict(state)
    with pytest.warns(XnnquantWarning, match="'inputs_1' was the same"):
        graph = convert_pt2e(fresh)
    assert simulated(model, graph, [(x, 10 * mask) for x, mask in samples]) > 30
    older.load_state_dict({key: each for key, each in state.items() if ".result" not in key})
    with pytest.raises(CalibrationError, match="never varied"):
        convert_pt2e(older)


def test_a_model_that_was_exported_with_its_dropout_on_gets_the_techniques():
    layers, samples = uneven()
    model = nn.Sequential(*layers[:4], nn.Dropout(0.2), layers[4])
    in_training = converted(model.train(), samples, everywhere(STATIC))
    in_eval = converted(model.eval(), samples, everywhere(STATIC))
    assert torch.equal(in_training(*samples[0]), in_eval(*samples[0]))
