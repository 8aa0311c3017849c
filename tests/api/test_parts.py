import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.kit import STATIC, Net, assert_same_state, chain, conv, everywhere, run, sqnr
from xnnquant import CalibrationError, ConfigError, ModelError, Recovery, quantize_submodules


class Head(nn.Module):
    classes = 3

    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(4, 16), nn.Linear(16, 3)

    def forward(self, rows, *, gain):
        return self.out(self.hidden(rows * gain).relu())


class Detector(nn.Module):
    """Python decides how many rows reach the head, so it does not export whole."""

    def __init__(self):
        super().__init__()
        self.backbone, self.head, self.unused = chain(conv(), nn.ReLU(), conv()), Head(), nn.Linear(1, 1)
        self.eval()

    def forward(self, image):
        rows = self.backbone(image).flatten(2)[0].T
        return self.head(rows[: 2 + int(image[0, 0, 0].argmax())], gain=2.0)[:, : self.head.classes]


def photos():
    return [torch.randn(1, 4, 8, 8) for _ in range(24)]


def test_parts_are_quantized_in_place_and_become_methods():
    model, data = Detector(), photos()
    before = copy.deepcopy(model.state_dict())
    quantizer = everywhere(STATIC).set_module_name("head.out", None)
    result = quantize_submodules(model, ["backbone", "head"], iter(data), quantizer=quantizer)
    assert all(25 < sqnr(model(image), result.model(image)) < 70 for image in data[:4])
    assert set(result.parts["head"].weights) == {"head.hidden.weight"}
    program, rows = result.to_pte(), model.backbone(data[0]).flatten(2)[0].T[:5].detach().contiguous()
    assert sqnr(model.backbone(data[0]), run(program, [data[0]], "backbone")[0]) > 30
    assert sqnr(model.head(rows, gain=2.0), run(program, [rows, 2.0], "head")[0]) > 30
    assert_same_state(model, before)


def test_parts_train():
    data = photos()
    result = quantize_submodules(Detector().train(), ["backbone"], data, qat=True)
    assert result.model.backbone.training
    before = result.parts["backbone"].weights["backbone.0.weight"].data
    optimizer = torch.optim.SGD(result.model.train().parameters(), 1.0)
    result.model(data[0]).sum().backward()
    optimizer.step()
    assert not torch.equal(result.parts["backbone"].weights["backbone.0.weight"].data, before)
    assert sqnr(result.model.eval().backbone(data[1]), run(result.to_pte(), [data[1]], "backbone")[0]) > 38


def test_parts_train_from_what_the_engine_makes_of_them():
    model, data, unseen = Detector(), photos(), torch.cat(photos()).split(1)
    factors = torch.tensor([0.1, 1, 2, 0.3])
    model.backbone[0].weight.data *= factors.view(4, 1, 1, 1)
    model.backbone[0].bias.data *= factors
    model.backbone[2].weight.data /= factors.view(1, 4, 1, 1)
    quantizer = everywhere(STATIC).set_module_name("head.out", None)

    def accuracy(**options):
        result = quantize_submodules(model, ["backbone", "head"], data, quantizer=quantizer, **options)
        return sqnr(*(torch.cat([each.backbone(image) for image in unseen]) for each in (model, result.model)))

    start = accuracy(qat=True)
    assert start == pytest.approx(accuracy(), abs=0.5)
    assert start > accuracy(recovery=Recovery(False, False, False, False, False)) + 6


@pytest.mark.parametrize("qat", [False, True])
def test_validation_and_evaluate_are_of_the_whole_model(qat):
    model, unseen = Detector(), photos()[:5]

    def evaluate(candidate):
        return -sum(float((candidate(image) - model(image)).square().mean()) for image in unseen)

    result = quantize_submodules(model, ["backbone"], photos(), qat=qat, validation=iter(unseen), evaluate=evaluate)
    if qat:
        result.model.head.out.bias.data += 1
    report = result.report
    assert [(each.basis, each.samples, each.is_held_out) for each in report.outputs] == [("validation", 5, True)]
    assert report.score.float_model == 0
    assert report.score.program == pytest.approx(evaluate(result.model), rel=0.2)
    assert pickle.loads(pickle.dumps(result)).model(unseen[0]).shape == model(unseen[0]).shape


def test_bad_validation_and_evaluate_fail_early():
    with pytest.raises(CalibrationError, match=r"alidation.* empty"):
        quantize_submodules(Detector(), ["backbone"], photos(), validation=[])
    with pytest.raises(ConfigError, match="must return one number"):
        quantize_submodules(Detector(), ["backbone"], photos(), evaluate=lambda _: "good")


def test_a_part_that_does_not_export_gets_advice_that_is_left_to_follow():
    with pytest.raises(ModelError, match="Name the submodules or methods within it") as raised:
        quantize_submodules(chain(Detector()), ["0"], photos())
    assert "quantize_submodules" not in str(raised.value)
    with pytest.raises(CalibrationError, match="carries over") as raised:
        cache = Net(
            lambda m, x: m.fc(x) + m.rows[m.at.add_(1)],
            fc=nn.Linear(2, 2),
            rows=torch.ones(3, 2),
            at=torch.zeros(1).long(),
        )
        quantize_submodules(chain(cache), ["0"], torch.randn(4, 1, 2).unbind())
    assert "quantize_submodules" not in str(raised.value)


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        (["bakcbone"], ConfigError, "closest are 'backbone'"),
        (["head", "head.out"], ConfigError, "within"),
        (["unused"], CalibrationError, "never called"),
    ],
)
def test_bad_names(names, error, message):
    with pytest.raises(error, match=message):
        quantize_submodules(Detector(), names, photos())


def test_dynamic_shapes_are_by_part():
    with pytest.raises(ConfigError, match="among the parts"):
        quantize_submodules(Detector(), ["head"], photos(), dynamic_shapes={"haed": None})


@pytest.mark.parametrize("count", [5, 69])
def test_a_loaders_short_last_batch_early_or_late(count):
    model, data = chain(conv(), nn.Tanh()), torch.randn(count, 4, 8, 8)
    result = quantize_submodules(model, ["0"], DataLoader(TensorDataset(data, torch.arange(count)), 2))
    assert sqnr(model(data[:2]), result.model(data[:2])) > 28


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.total = nn.Linear(8, 8), nn.Buffer(torch.zeros(2, 8))

    def reset(self):
        self.total = torch.zeros(2, 8)

    def forward(self, token, last):
        last.copy_(self.fc(token))
        return self.fc(self.total.add_(last))


def decode(m, token):
    m.decoder.reset()
    last = torch.zeros(2, 8)
    m.decoder(token, last)
    return m.decoder(token, last) + last


@pytest.mark.parametrize("qat", [False, True])
def test_evaluate_scores_parts_whose_state_the_model_resets(qat):
    model, data = Net(decode, decoder=Decoder()), [torch.randn(2, 8) for _ in range(20)]
    expected = copy.deepcopy(model)(data[0])
    result = quantize_submodules(model, ["decoder"], data, qat=qat, evaluate=lambda m: sqnr(expected, m(data[0])))
    assert 25 < result.report.score.program < 70


@pytest.mark.parametrize("qat", [False, True])
def test_a_parts_state_starts_fresh_and_stays_the_models(qat):
    model, data = Net(decode, decoder=Decoder()), [torch.randn(2, 8) for _ in range(20)]
    result = quantize_submodules(model, ["decoder"], data, quantizer=everywhere(STATIC), qat=qat)
    first = result.parts["decoder"].module(data[0], torch.zeros(2, 8))
    assert sqnr(model.decoder(data[0], torch.zeros(2, 8)), first) > 25
    assert all(sqnr(model(token), result.model(token)) > 25 for token in data[:3])
