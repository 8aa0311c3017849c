"""What trains is the caller's model, and what is deployed is what was trained."""

import copy
import functools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.kit import DYNAMIC, QAT, Net, calibrate, chain, conv, draws, everywhere, images, mlp, norm, sqnr
from xnnquant import ModelError, ProgramError, convert, prepare_qat, quantize_submodules
from xnnquant.errors import quietly


def tapped():
    model = Net(lambda m, x: m.body(x) + m.head(m.taps["early"]), body=chain(conv(), nn.ReLU(), conv()), head=conv())
    model.taps = {}
    model.body[1].register_forward_hook(lambda module, inputs, output: model.taps.update(early=output))
    return model


def wrapped():
    model = chain(conv(), nn.ReLU(), conv())
    inner = model.forward
    model.forward = functools.wraps(inner)(lambda x: 2 * inner(x))
    return model


def wrapped_in_a_script():
    script = {"model": chain(conv(), nn.ReLU(), conv()), "factor": 2}
    exec("inner = model[2].forward\nmodel[2].forward = lambda x: factor * inner(x) + model[0].bias.sum()", script)
    return script["model"]


def with_a_default():
    model = Net(lambda m, x: m.steps[0](x), layer=conv())
    model.steps = (lambda x, *, layers={0: model.layer.forward}: layers[0](x),)
    return model


@pytest.mark.parametrize("make", [tapped, wrapped, wrapped_in_a_script, with_a_default])
def test_a_closure_follows_the_copy(make):
    model, samples = make(), draws(2, 4, 8, 8, count=12)
    calibrate(model, samples[0])
    prepared = prepare_qat(model, samples[0], calibration=samples[:8])
    prepared.train()(*samples[0]).sum().backward()
    assert all(each.grad is None for each in model.parameters())
    assert all(each.grad is not None for each in prepared.parameters())
    assert sqnr(model(*samples[-1]), convert(prepared).module(*samples[-1])) > 25


def test_a_closure_follows_the_copy_that_holds_the_parts():
    model, samples = Net(lambda m, x: m.inner(x), inner=wrapped()), draws(2, 4, 8, 8)
    parts = quantize_submodules(model, ["inner.0"], samples)
    assert 25 < sqnr(model(*samples[0]), parts.model(*samples[0])) < 80


def test_what_still_reaches_the_original_is_refused():
    model = Net(lambda m, x: m.find()(x), layer=conv())
    model.find = weakref.ref(model.layer)
    with pytest.raises(ModelError, match=r"still uses the original's 'layer\.weight'"):
        prepare_qat(model, images())


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_weight_that_only_training_reads_itself_is_refused(is_frozen):
    def forward(m, x):
        return m.a(x) @ m.head.weight.T if m.training else m.head(m.a(x))

    model, inputs = Net(forward, a=nn.Linear(8, 8), head=nn.Linear(8, 4, bias=False)), (torch.randn(4, 8),)
    model.head.requires_grad_(not is_frozen)
    prepared = prepare_qat(model, inputs)
    prepared(*inputs)
    with pytest.raises(ModelError, match=r"'head\.weight' is training in float"):
        prepared.train()(*inputs)
    prepared = prepare_qat(model, inputs, everywhere(DYNAMIC).set_module_name("head", None))
    assert torch.allclose(prepared(*inputs), prepared.train()(*inputs), atol=1e-6)


def test_a_penalty_on_a_layer_that_training_skips_is_no_fault():
    def forward(m, x):
        return x.to(m.b.weight.dtype) if m.skips else m.b(m.a(x))

    model, inputs = Net(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8)), (torch.randn(4, 8),)
    model.skips = False
    prepared = prepare_qat(model, inputs).train()
    for prepared.skips in (True, False):
        with quietly():
            (prepared(*inputs).sum() + sum(each.square().sum() for each in prepared.parameters())).backward()
    assert sqnr(model(*inputs), convert(prepared).module(*inputs)) > 30


def test_a_packed_sequence_is_refused():
    def forward(m, x):
        return m.lstm(nn.utils.rnn.pack_padded_sequence(x, [5, 3], batch_first=True) if m.training else x)[1][0]

    prepared = prepare_qat(Net(forward, lstm=nn.LSTM(8, 8, batch_first=True)), x := torch.randn(2, 5, 8))
    with pytest.raises(ModelError, match="'lstm' would train in float"):
        prepared.train()(x)


def test_a_model_in_training_mode_whose_export_differs_is_told_why():
    model = Net(lambda m, x: m.layer(x) + torch.compiler.is_exporting(), layer=conv()).train()
    with pytest.raises(ModelError, match="a test for tracing"):
        prepare_qat(model, images())
    assert all(each.training for each in model.modules())


def test_a_program_that_is_not_what_was_trained_is_refused():
    prepared = prepare_qat(mlp(8, 8), x := torch.randn(4, 8))
    inner = prepared.forward
    prepared.forward = lambda x: inner(x).flip(-1)
    with pytest.raises(ProgramError, match="not what was trained"):
        convert(prepared).to_pte()
    prepared.forward = inner
    assert sqnr(prepared(x), convert(prepared)(x)) > 50


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 4)

    def forward(self, x, mask=None, labels=None, gain=1.0, more=None, unused=None):
        mask = mask if more is None else more.get("mask", mask)
        scores = self.layer(x if mask is None else x * mask) * gain
        return scores if labels is None else F.cross_entropy(scores, labels)


MASK, LABELS = torch.tensor([1.0, 0] * 4), torch.tensor([0, 1, 2, 3])


@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        ("mask", (MASK,), {}),
        ("mask", (), {"mask": MASK, "labels": LABELS}),
        ("mask", (), {"more": {"mask": MASK}}),
        ("gain", (), {"gain": 2.0}),
    ],
)
def test_an_input_that_only_training_passes_is_refused(name, args, kwargs):
    x = torch.randn(4, 8)
    prepared = prepare_qat(Masked(), {"x": x, "more": {}})
    prepared(x, *args, **kwargs)
    prepared(x, torch.ones(8))
    with pytest.raises(ModelError, match=f"passes the input '{name}', which the example inputs lack"):
        convert(prepared)


@pytest.mark.parametrize("mask", [MASK, None])
def test_labels_and_inputs_that_the_example_names_are_no_fault(mask):
    example = {"x": torch.randn(4, 8), "mask": mask}
    trained = prepare_qat(Masked(), example["x"])
    trained(example["x"], MASK)
    (prepared := prepare_qat(Masked(), example)).load_state_dict(trained.state_dict())
    prepared(example["x"], MASK, LABELS, gain=1.0, unused=MASK)
    assert sqnr(prepared.eval()(**example), convert(prepared).module(**example)) > 60


def test_a_ruined_program_is_refused_before_any_training():
    samples = [(torch.rand(1, 4, 8, 8) * (255 if index == 5 else 1),) for index in range(32)]
    with quietly():
        result = convert(
            prepare_qat(chain(conv(), nn.ReLU(), conv()), samples[0], everywhere(QAT), calibration=samples)
        )
    with pytest.raises(ProgramError, match="too inaccurate"):
        result.to_pte()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_a_model_that_is_cast_trains_and_deploys(dtype, is_calibrated):
    body = conv(), norm(), nn.SiLU(), conv(), nn.Hardsigmoid(), conv(), nn.Flatten(), nn.Linear(256, 8)
    model, samples = chain(*body), draws(4, 4, 8, 8)
    given = copy.deepcopy(model).to(dtype) if is_calibrated else model
    prepared = prepare_qat(given, samples[0], calibration=samples if is_calibrated else None).to(dtype).train()
    optimizer = torch.optim.SGD(prepared.parameters(), 1e-3)
    for (x,) in samples:
        optimizer.zero_grad()
        prepared(x.to(dtype)).square().mean().backward()
        optimizer.step()
    assert {each.dtype for each in prepared.xnnquant.buffers() if each.is_floating_point()} == {torch.float32}
    assert sqnr(prepared.eval()(x.to(dtype)), convert(prepared).module(x)) > 30
