"""The smallest program for a KL, and the cache in float16."""

import math
import re

import pytest
import torch

import xnnquant
from tests.hub.kit import quantized, sqnr_in_pieces, tiny_model
from tests.kit import precisions
from xnnquant import ConfigError
from xnnquant.engine.search import correcting
from xnnquant.engine.search.configs import is_int8
from xnnquant.engine.search.weight_noise import WeightNoises
from xnnquant.graph.attributes import state_of
from xnnquant.hub.search import TaskSearch


def confident(**changes):
    torch.manual_seed(0)
    model = tiny_model(**changes)
    model.model.norm.weight.data *= 3
    return model


def four_bit_layers(result):
    return sum("int4" in each for each in precisions(result._program.graphs["forward"]).values())


def chosen_kl(result):
    return float(re.search(r"chosen on text where the KL is ([\d.]+)\.", " ".join(result._program.notes))[1])


@pytest.fixture(scope="module")
def by_default():
    return quantized(confident(), calibration=None)


@pytest.mark.slow
def test_the_default_keeps_the_kl_on_the_runtime_with_some_layers_in_4_bits(by_default):
    assert 0.025 < chosen_kl(by_default) <= 0.05
    assert 0.025 < by_default.report.language.kl < 0.06
    assert 0 < four_bit_layers(by_default) < four_bit_layers(quantized(confident(), max_kl=math.inf)) == 7
    assert not [each for each in precisions(by_default._program.graphs["forward"]).values() if "group" in each]


@pytest.mark.slow
@pytest.mark.parametrize("error", [0.1, 10])
def test_estimates_that_are_far_off_are_corrected(error, by_default, monkeypatch):
    exact = WeightNoises.of
    monkeypatch.setattr(WeightNoises, "of", lambda *arguments: error * exact(*arguments))
    result = quantized(confident(), calibration=None)
    assert chosen_kl(result) <= 0.05
    assert abs(four_bit_layers(result) - four_bit_layers(by_default)) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("widening_helps", [True, False])
def test_a_near_miss_is_rounded_again_only_where_widening_does_not_mend_it(widening_helps, monkeypatch):
    steps, exact = [], WeightNoises.of

    def record(name, step):
        def recorded(search, chosen):
            steps.append((name, sum(not is_int8(option.precision) for option in chosen.values())))
            return step(search, chosen)

        monkeypatch.setattr(TaskSearch, name, recorded)

    record("round", TaskSearch.round)
    record("widen", TaskSearch.widen if widening_helps else lambda search, _: search._result)
    monkeypatch.setattr(WeightNoises, "of", lambda *arguments: 0.5 * exact(*arguments))
    monkeypatch.setattr(correcting, "NEAR_NOISE", (0.75, math.inf))  # the estimates stay as they are
    result = quantized(confident(), calibration=None)

    # The layers in 4 bits are 7 at first. With 6 the KL is too high however they are rounded, and with 5 it is not.
    misses = [("round", 7), ("widen", 6), ("round", 6)]
    assert steps == [*misses, ("widen", 5), *([] if widening_helps else [("round", 5)])]
    assert four_bit_layers(result) == 5
    assert chosen_kl(result) <= 0.05


def test_a_kl_out_of_reach_is_named():
    with pytest.raises(ConfigError, match=r"No program reaches a KL of 1e-09\. With every open layer in int8, it is"):
        quantized(tiny_model(), max_kl=1e-9)


def test_a_cache_stays_float32_where_float16_would_harm_it():
    model = tiny_model("qwen2")
    model.model.layers[0].self_attn.k_proj.bias.data += 3000
    model.model.layers[1].self_attn.v_proj.bias.data += 5000
    program = quantized(model, recovery=xnnquant.Recovery(smooth=False))._program
    kinds = {path.rpartition(".")[2]: each.dtype for path, each in state_of(program.graphs["forward"]).items()}
    assert kinds == {"keys_0": torch.float32, "values_0": torch.half, "keys_1": torch.half, "values_1": torch.float32}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2_moe"])
def test_a_gpu_rounds_as_well_as_the_cpu(family):
    model = tiny_model(family)
    torch.cuda.reset_peak_memory_stats()
    here, there = (quantized(model, calibration=None, max_kl=math.inf, device=each) for each in (None, "cuda"))
    assert torch.cuda.max_memory_allocated() > 1 << 16
    assert all(each.is_cpu for each in there._program.graphs["forward"].state_dict().values())
    assert len(there._program.gains) >= len(here._program.gains) - 2
    assert sqnr_in_pieces(there._program.graphs, model, 16) > sqnr_in_pieces(here._program.graphs, model, 16) - 2
