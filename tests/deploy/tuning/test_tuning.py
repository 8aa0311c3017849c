import re

import pytest
import torch
from torch import nn

import xnnquant
from tests.kit import Net, chain, conv, images, mlp, precisions, sqnr
from xnnquant import ConfigError, ModelError, XNNPACKQuantizer, XnnquantWarning, tune
from xnnquant.engine import ptq


def samples():
    return [torch.randn(32, 64) for _ in range(8)]


def unequal():
    """`minor` hardly matters to the output, and `major` does."""
    return Net(lambda m, x: m.major(x) + 0.01 * m.minor(x).tanh(), major=nn.Linear(64, 64), minor=nn.Linear(64, 64))


@pytest.mark.parametrize(
    ("budget", "major", "minor"),
    [(10, "int4", "int4"), (35, "int8", "int4"), (55, "float", "int4"), (75, "float", "int8")],
)
def test_spends_precision_where_it_matters(budget, major, minor):
    model, data = unequal(), samples()
    result = tune(model, data[0], iter(data), min_sqnr=budget)
    found = precisions(result.module)
    assert major in found["major"]
    assert minor in found["minor"]
    assert sqnr(model(unseen := samples()[0]), result(unseen)) > budget
    assert "met the budget" in result.report.notes[-1]


def test_a_float16_model_is_ranked_too():
    model, data = unequal().half(), [each.half() for each in samples()]
    found = precisions(tune(model, data[0], data, min_sqnr=35).module)
    assert "int8" in found["major"] and "int4" in found["minor"]


def test_a_table_stays_float_where_int8_would_miss_the_budget():
    def forward(m, ids):
        rows = m.table(ids)
        return rows + 1e-4 * m.fc(rows)

    model = Net(forward, table=nn.Embedding(50, 64), fc=nn.Linear(64, 64))
    data = [torch.randint(50, [32]) for _ in range(8)]
    assert set(tune(model, data[0], data, min_sqnr=60).weights) == {"fc.weight"}


def test_the_choice_is_ordinary_selectors(tmp_path):
    model, data = unequal(), samples()
    result = tune(model, data[0], data, min_sqnr=10, quantizer=XNNPACKQuantizer().set_module_name("minor", None))
    assert precisions(result.module)["minor"] == "float"
    result.quantizer.save_recipe(tmp_path / "r.yaml")
    again = xnnquant.quantize(model, data[0], data, quantizer=XNNPACKQuantizer.from_recipe(tmp_path / "r.yaml"))
    assert again.to_pte() == result.to_pte()


def test_a_users_metric_at_any_batch_size_within_a_limit_on_trials():
    model, data, scores = mlp(64, 64, 64, 8), samples(), []
    test = torch.randn(70, 64)

    def evaluate(candidate):
        device = next(candidate.parameters()).device
        scores.append(-float((candidate.eval()(test.to(device)) - model(test)).abs().mean()))
        return scores[-1]

    result = tune(model, data[0], data, evaluate=evaluate, max_drop=0.002, max_trials=3)
    assert len(scores) <= 1 + 3 + 2  # the float model, the trials, and confirmations on the runtime
    assert (result(test[:32]) - model(test[:32])).abs().mean() < 0.0025
    assert result.weights
    assert result.report.score.float_model == scores[0]
    assert result.report.score.program in scores[1:]


def test_a_budget_that_cannot_be_met_is_an_error():
    model, data, best = unequal(), samples(), []

    def evaluate(candidate):
        best.append(-float((candidate(data[0]) - model(data[0])).abs().mean()))
        return best[-1] + (len(best) == 1)  # no candidate can match the float model's score

    with pytest.raises(ConfigError, match=r"could not meet the budget.*a drop of 1"):
        tune(model, data[0], data, evaluate=evaluate, max_drop=0.1, max_trials=2)


def noisy_stem():
    """One loud channel of the input leaves the others few steps, so the first conv cannot be static."""
    model = chain(conv(4, 16), nn.Hardswish(), conv(16, 32), nn.ReLU(), conv(32, 32), nn.ReLU(), conv(32, 8))
    loudness = torch.tensor([100.0, 1, 1, 1]).view(4, 1, 1)
    model[0].weight.data /= loudness
    return model, [torch.randn(1, 4, 16, 16) * loudness for _ in range(16)]


@pytest.mark.parametrize(("target", "stem"), [("phone", "float16"), ("x86", "float|dynamic int8")])
def test_the_speed_objective_takes_only_the_noisy_layer_out_of_static_int8(target, stem, tmp_path):
    model, data = noisy_stem()
    options = {"target": target, "recovery": xnnquant.Recovery(smooth=False)}
    result = tune(model, data[0], data, min_sqnr=25, objective="speed", **options)
    found = precisions(result.module)
    assert re.fullmatch(stem, found["0"]) and found["4"] == "static int8"
    assert result.report.outputs[0].sqnr >= 25
    result.quantizer.save_recipe(tmp_path / "r.yaml")
    again = xnnquant.quantize(
        model, data[0], data, quantizer=XNNPACKQuantizer.from_recipe(tmp_path / "r.yaml"), **options
    )
    assert precisions(again.module) == found


def test_the_engine_runs_for_few_candidates_and_not_for_the_advice(monkeypatch):
    model, data, runs = mlp(64, 64, 64, 64, 64, 8), samples(), []
    run = ptq.run
    monkeypatch.setattr(ptq, "run", lambda *arguments: runs.append(1) or run(*arguments))
    result = tune(model, data[0], data, min_sqnr=40)
    assert result.report.suggestions
    assert 1 <= len(runs) <= 4
    assert any("int4" in each for each in precisions(result.module).values())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"evaluate": lambda _: float("nan"), "max_drop": 1},
        {"max_drop": 1},
        {"min_sqnr": 20, "objective": "fast"},
        {"min_sqnr": 20, "max_trials": 0},
        {"min_sqnr": 20, "target": "gpu"},
    ],
)
def test_bad_arguments(options):
    with pytest.raises(ConfigError):
        tune(unequal(), samples()[0], samples(), **options)


def test_an_sqnr_needs_a_float_output():
    with pytest.raises(ConfigError, match="float output"):
        tune(Net(lambda m, x: m.fc(x).argmax(1), fc=nn.Linear(64, 8)), samples()[0], samples(), min_sqnr=60)


def test_a_residual_sum_is_float_when_its_convs_are():
    model, inputs = Net(lambda m, x: m.c(m.a(x) + m.b(x)), a=conv(), b=conv(), c=conv()), images()
    with pytest.warns(XnnquantWarning, match="nothing was quantized"):
        result = tune(model, inputs, [inputs], min_sqnr=70, max_trials=2)
    assert sqnr(model(*inputs), result.module(*inputs)) > 70


def test_each_candidate_and_the_result_start_from_the_first_state():
    model, data = Net(lambda m, x: m.total.add_(m.fc(x)) * 2, fc=nn.Linear(64, 8), total=torch.zeros(32, 8)), samples()
    result = tune(model, data[0], data, min_sqnr=33)
    assert sqnr(model(data[0]), result(data[0])) > 33


def test_a_selector_within_a_tuned_layer_is_kept():
    class Adapted(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.adapter(x)

    model = Net(lambda m, x: m.fc(x), fc=Adapted(64, 8))
    model.fc.adapter = nn.Linear(64, 8).eval()
    result = tune(
        model, samples()[0], samples(), min_sqnr=5, quantizer=XNNPACKQuantizer().set_module_type(nn.Linear, None)
    )
    assert set(result.weights) == {"fc.weight"}


def test_batches_are_not_joined_where_an_output_does_not_start_with_them():
    model, data = Net(lambda m, x: m.fc(x).T, fc=nn.Linear(64, 8)), samples()
    with pytest.raises(ModelError, match="example's batch size"):
        tune(model, data[0], data, evaluate=lambda candidate: candidate(torch.randn(40, 64)).sum(), max_drop=1)


def test_a_size_goes_to_the_layer_that_matters_and_the_least_is_named():
    model, data = unequal(), samples()
    with pytest.raises(ConfigError, match=r"smallest possible has (\d+) bytes") as refusal:
        tune(model, data[0], data, max_bytes=100)
    most = int(re.search(r"has (\d+)", str(refusal.value))[1]) + 2200  # one layer's 8 bits, and not both
    result = tune(model, data[0], data, max_bytes=most)
    assert len(result.to_pte()) <= most
    assert precisions(result.module)["major"].endswith("int8") and "int4" in precisions(result.module)["minor"]


def test_the_reported_figure_is_of_samples_that_had_no_say():
    model, data = unequal(), [torch.randn(32, 64) for _ in range(16)]
    (output,) = tune(model, data[0], data, min_sqnr=35).report.outputs
    assert (output.samples, output.unseen) == (4, 4) and output.sqnr >= 35
    choices = [
        precisions(tune(model, data[0], data, min_sqnr=35, validation=samples()[:count]).module) for count in (1, 8)
    ]
    assert choices[0] == choices[1]


def test_validation_samples_that_changed_the_choice_are_not_called_unseen():
    model, data = unequal(), samples()
    model.major.weight.data[:, 0] = model.minor.weight.data[:, 0] = 0
    harder = [x.index_fill(1, torch.tensor(0), 100) for x in samples()]
    result = tune(model, data[0], data, min_sqnr=35, validation=harder)
    (output,) = result.report.outputs
    assert output.sqnr >= 35 and not output.is_held_out
    assert any("may flatter" in note for note in result.report.notes)
