"""With torchao's own prepare and convert, and the user's own loop, the engine gives what `quantize` gives."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import compare_results, extract_results_from_loggers, prepare_for_propagation_comparison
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
    program_of,
    sqnr,
)
from xnnquant import CalibrationError, XNNPACKQuantizer, XnnquantWarning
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


def test_memory_stays_bounded_and_the_converted_graph_holds_no_sample():
    prepared = prepare_pt2e(exported(mlp(4, 4), (torch.randn(1, 4),)), everywhere(STATIC))
    calibrate(prepared, *draws(1, 4, count=3000))
    kept = weakref.WeakSet(each.inputs[0] for each in prepared.input_recorder.collector.dataset().everything)
    assert 1000 < len(kept) < 1100
    graph = convert_pt2e(prepared)
    assert not any(node.op == "call_module" and "recorder" in node.target for node in graph.graph.nodes)
    gc.collect()
    assert not kept


def test_a_prepared_graph_can_be_copied_and_its_ranges_loaded():
    model, samples = uneven()
    prepared, fresh = (prepare_pt2e(exported(model, samples[0]), everywhere(STATIC)) for _ in range(2))
    calibrate(prepared, *samples)
    assert simulated(model, convert_pt2e(copy.deepcopy(prepared)), samples) > 30
    torch.save(prepared.state_dict(), file := io.BytesIO())
    file.seek(0)
    fresh.load_state_dict(torch.load(file))
    assert simulated(model, convert_pt2e(fresh), samples) > 5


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


def test_loaded_ranges_of_an_input_that_never_varied_are_refused():
    model, samples = Net(lambda m, x, mask: m.b(m.a(x) * mask), a=conv(), b=conv()), draws(1, 4, 8, 8)
    samples = [(x, torch.ones_like(x)) for (x,) in samples]
    calibrated, fresh = (prepare_pt2e(exported(model, samples[0]), everywhere(STATIC)) for _ in range(2))
    fresh.load_state_dict(calibrate(calibrated, *samples).state_dict())
    with pytest.raises(CalibrationError, match="never varied"):
        convert_pt2e(fresh)
