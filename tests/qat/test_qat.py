"""Quantization-aware training, in both flows."""

import copy
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import get_symmetric_quantization_config as stock_config
from torch import nn
from torch.export import Dim
from torchao.quantization.pt2e import disable_fake_quant, move_exported_model_to_eval, move_exported_model_to_train
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import ComposableQuantizer

import xnnquant
from tests import digits
from tests.kit import (
    QAT,
    Net,
    assert_same_state,
    calibrate,
    chain,
    config,
    conv,
    everywhere,
    exported,
    images,
    judge,
    lower,
    mlp,
    norm,
    precisions,
    sqnr,
    tokens,
)
from xnnquant import FileFormatError, ModelError, Recovery, XNNPACKQuantizer, convert, prepare_qat
from xnnquant.errors import quietly

FIXTURES = Path(__file__).parents[1] / "fixtures"


def step(model, inputs, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    optimizer.zero_grad()
    outputs = model(*inputs)
    (outputs[0] if isinstance(outputs, tuple) else outputs).float().square().mean().backward()
    optimizer.step()


PLUGIN = {
    "conv, norm and relu6": lambda: (chain(conv(bias=False), norm(eps=0.1), nn.ReLU6(True), conv()), images(4), QAT),
    "per tensor": lambda: (chain(conv(), norm(), nn.ReLU(), nn.Dropout(0.01), conv()), images(4), config(is_qat=True)),
    "transposed": lambda: (chain(nn.ConvTranspose2d(4, 6, 2, groups=2), norm(6), nn.ReLU()), images(4), QAT),
    "linear and norm": lambda: (chain(nn.Linear(16, 8), norm(8, nn.BatchNorm1d)), (torch.randn(32, 16),), QAT),
    "dynamic": lambda: (mlp(16, 16, 8), tokens(), config(True, True, True)),
    "4-bit": lambda: (mlp(32, 32, 8), tokens(32), config(True, True, True, -128, 127, -8, 7, group_size=32)),
    "learned": lambda: (chain(conv(), norm(), nn.ReLU()), images(4), config(True, True, learn_ranges=True)),
    "stock's config": lambda: (chain(conv(), norm(), nn.ReLU(), conv()), images(4), stock_config(True, True)),
}


@pytest.mark.parametrize("name", PLUGIN)
def test_plugin_flow(name):
    model, inputs, chosen = PLUGIN[name]()
    prepared = prepare_qat_pt2e(exported(model.train(), inputs), everywhere(chosen))
    calibrate(prepared, *[inputs] * 30)
    step(prepared, inputs)
    assert all(parameter.grad is not None for parameter in prepared.parameters())
    move_exported_model_to_eval(prepared)
    xnnquant.freeze_observers(prepared)
    simulated = copy.deepcopy(prepared)
    converted = convert_pt2e(prepared)
    outcome = judge(converted, lower(converted, inputs), simulated, inputs)
    assert outcome.is_one_delegate, outcome.summary
    assert outcome.sqnr > 36
    assert not outcome.float_layers


def side_by_side(**parts):
    """torchao takes a second for each switch of mode, so one model has all the cases, with an output for each."""
    return Net(lambda m, x: {name: part(x) for name, part in m.named_children()}, **parts).train()


def test_the_plugin_flow_keeps_dropout_through_a_mode_switch():
    kinds = {"plain": nn.Dropout(0.1), "in_place": nn.Dropout(0.1, inplace=True), "channels": nn.Dropout2d(0.1)}
    model, inputs = side_by_side(**{name: chain(conv(4, 64), each) for name, each in kinds.items()}), images(16)
    prepared = prepare_qat_pt2e(exported(model, inputs), everywhere(QAT)).apply(disable_fake_quant)
    for switch, share in [(move_exported_model_to_eval, 0), (move_exported_model_to_train, 0.1)] * 2:
        found = {name: float((each == 0).float().mean()) for name, each in switch(prepared)(*inputs).items()}
        assert found == pytest.approx(dict.fromkeys(kinds, share), abs=0.04)
    assert min(map(sqnr, model.eval()(*inputs).values(), convert_pt2e(prepared)(*inputs).values())) > 25


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_the_plugin_flow_switches_all_that_has_a_mode(is_dynamic):
    parts = {
        "attention": Net(lambda m, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * m.training)),
        "heads": Net(lambda m, x: m.inner(x, x, x)[0], inner=nn.MultiheadAttention(16, 2, 0.5)),
        "lstm": Net(lambda m, x: m.inner(x)[0], inner=nn.LSTM(16, 16, 2, dropout=0.5)),
        "gru": Net(lambda m, x: m.inner(x)[0], inner=nn.GRU(16, 16, 2, dropout=0.5)),
        "rrelu": nn.RReLU(0, 1),
        "norm": nn.InstanceNorm1d(6, momentum=0, track_running_stats=True),
    }
    model, inputs = side_by_side(**{name: chain(nn.Linear(16, 16), each) for name, each in parts.items()}), tokens()
    prepared = prepare_qat_pt2e(exported(model, inputs), everywhere(config(True, True, is_dynamic)))
    wanted = model.eval()(*inputs)

    def agreement(module):
        return [sqnr(wanted[name], each) for name, each in module(*inputs).items()]

    assert min(agreement(move_exported_model_to_eval(prepared.apply(disable_fake_quant)))) > 80
    assert max(agreement(move_exported_model_to_train(prepared))) < 25
    converted = convert_pt2e(prepared)
    assert min(agreement(converted)) > 25
    unrolled = {each for name, each in precisions(converted).items() if name.startswith("gru.1.inner")}
    assert ("dynamic int8" in unrolled) == is_dynamic


def test_two_composed_quantizers_each_fuse_their_batch_norm():
    model, inputs = chain(conv(), norm(), nn.ReLU(), conv(), norm(eps=0.5), nn.ReLU()).train(), images(4)
    parts = [XNNPACKQuantizer().set_module_name(name, config(is_qat=True)) for name in "03"]
    prepared = calibrate(prepare_qat_pt2e(exported(model, inputs), ComposableQuantizer(parts)), *[inputs] * 30)
    move_exported_model_to_eval(prepared)
    converted = convert_pt2e(prepared)
    outcome = judge(converted, lower(converted, inputs), model.eval(), inputs)
    assert outcome.sqnr > 25
    assert sum("Convert" in kernel for kernel in outcome.kernels) == 2


def test_the_plugin_flow_keeps_batch_norms_settings_through_a_mode_switch():
    model, inputs = chain(conv(), norm(eps=0.5, momentum=0.3)).train(), images(4)
    twin = copy.deepcopy(model)
    prepared = prepare_qat_pt2e(exported(model, inputs), everywhere(QAT)).apply(disable_fake_quant)
    for switch, training in [(move_exported_model_to_eval, False), (move_exported_model_to_train, True)] * 2:
        switch(prepared)
        torch.testing.assert_close(prepared(*inputs), twin.train(training)(*inputs))
    xnnquant.freeze_batch_norm(prepared)
    torch.testing.assert_close(prepared(*inputs), twin.eval()(*inputs))


class Branching(nn.Module):
    """Has stochastic depth, dropout, a zero-initialized gain and an auxiliary head."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(conv(), norm(eps=0.01, momentum=0.3), nn.ReLU(inplace=True))
        self.block = nn.Sequential(conv(bias=False), norm())
        self.block[1].weight.data[0] = 0
        self.drop, self.head, self.aux = nn.Dropout(0.1), nn.Linear(4, 5), nn.Linear(256, 5)

    def forward(self, x):
        x = self.stem(x)
        branch = self.block(x)
        if self.training:
            branch = branch * branch.new_empty(branch.shape[0], 1, 1, 1).bernoulli_(0.8).div_(0.8)
        logits = self.head(self.drop((x + branch).mean((2, 3))))
        return (logits, self.aux(x.flatten(1))) if self.training else logits


@pytest.mark.parametrize("chosen", [QAT, config(is_qat=True)])
def test_without_fake_quantization_it_is_the_float_model(chosen):
    model = Branching()
    prepared = prepare_qat(model, images(1), everywhere(chosen)).apply(disable_fake_quant)
    for training, batch in [(True, 4), (False, 4), (True, 3), (True, 5), (True, 1), (False, 1)]:
        inputs, results = images(batch), []
        for each in (model, prepared):
            torch.manual_seed(batch)
            each.train(training).zero_grad()
            outputs = each(*inputs)
            sum(output.square().sum() for output in outputs).backward()
            results.append((outputs, {name: p.grad for name, p in each.named_parameters()}))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(dict(prepared.stem.named_buffers()), dict(model.stem.named_buffers()))


@pytest.mark.parametrize(
    "chosen",
    [QAT, config(is_qat=True), config(True, True, power_of_two=True), config(True, True, learn_ranges=True), None],
)
def test_eval_mode_matches_the_program_and_training_goes_on(chosen):
    model = Branching()
    before = copy.deepcopy(model.state_dict())
    prepared = prepare_qat(model, images(2), chosen and everywhere(chosen), dynamic_shapes=({0: Dim("n", max=16)},))
    for _ in range(3):
        step(prepared, images(8))
    result, inputs = convert(prepared), images(16)
    outcome = judge(result.module, result.to_pte(), prepared.eval(), inputs)
    assert outcome.is_one_delegate, outcome.summary
    # Power-of-two scales make exact ties common, and PyTorch and XNNPACK break them differently.
    assert outcome.sqnr > (35 if chosen == config(True, True, power_of_two=True) else 40)
    deployed = result.module(*inputs)
    step(prepared.train(), images(8))
    assert torch.equal(result.module(*inputs), deployed)
    assert not torch.equal(convert(prepared).module(*inputs), deployed)
    assert_same_state(model, before)


def test_cat_inputs_train_with_their_shared_scale():
    model = Net(lambda m, x: torch.cat([m.a(x), m.b(x) * 5], 1)[:, :4], a=conv(), b=conv())
    prepared = calibrate(prepare_qat(model, inputs := images(), everywhere(QAT)), inputs)
    xnnquant.freeze_observers(prepared)
    assert sqnr(prepared(*inputs), convert(prepared)(*inputs)) > sqnr(model(*inputs), prepared(*inputs)) + 6


def test_freezing():
    model = Branching()
    model.block[1].eval()
    prepared = prepare_qat(model, images(), everywhere(config(True, True, learn_ranges=True))).eval().train()
    step(prepared, images())
    assert torch.equal(prepared.block[1].running_mean, model.block[1].running_mean)
    assert not torch.equal(prepared.stem[1].running_mean, model.stem[1].running_mean)
    xnnquant.freeze_batch_norm(prepared)
    xnnquant.freeze_observers(prepared)
    fake_quant = prepared.xnnquant.get_submodule("stem-0/output")
    scale, buffers = fake_quant.scale, copy.deepcopy(dict(prepared.named_buffers()))
    step(prepared.train(), (10 * images()[0],), torch.optim.AdamW(prepared.parameters()))
    torch.testing.assert_close(dict(prepared.named_buffers()), buffers, rtol=0, atol=0)
    assert fake_quant.scale == scale


def test_evaluation_calibrates_only_until_training_starts():
    prepared = prepare_qat(chain(conv()), images(), everywhere(QAT))
    fake_quant = prepared.xnnquant.get_submodule("0/input")
    calibrate(prepared.eval(), images(), (torch.full((2, 4, 8, 8), 50.0),))
    step(prepared.train(), images())
    assert 49 < (high := float(fake_quant.bounds[1])) < 50
    calibrate(prepared.eval(), (torch.full((2, 4, 8, 8), 500.0),))
    assert fake_quant.bounds[1] == high


def test_learned_scales_exist_before_the_optimizer_and_move():
    prepared = prepare_qat(chain(conv(), nn.ReLU()), images(), everywhere(config(True, True, learn_ranges=True)))
    optimizer = torch.optim.Adam(prepared.parameters(), 0.01)
    step(prepared.train(), images(), optimizer)
    learned = [parameter for name, parameter in prepared.named_parameters() if name.endswith("log_gain")]
    assert len(learned) == 3
    assert all(parameter.any() for parameter in learned)


def test_equalization_before_training_keeps_both_modes():
    model = digits.trained()
    prepared = prepare_qat(model, digits.example(), recovery=Recovery(equalize=True)).apply(disable_fake_quant)
    assert not torch.allclose(prepared.get_submodule("1").weight, model[1].weight)
    for training in (False, True):
        assert sqnr(model.train(training)(*digits.example()), prepared.train(training)(*digits.example())) > 80


def test_a_deep_copy_is_independent():
    prepared = prepare_qat(Branching(), images(), everywhere(QAT))
    step(prepared, inputs := images())
    teacher = copy.deepcopy(prepared).eval()
    answer, state = teacher(*inputs), copy.deepcopy(teacher.state_dict())
    step(prepared, images())
    assert torch.equal(teacher(*inputs), answer)
    assert_same_state(teacher, state)
    assert prepared.training
    assert sqnr(answer, convert(teacher).module(*inputs)) > 40


def checkpointed_model():
    return prepare_qat(Branching(), images(), everywhere(config(True, True, learn_ranges=True)))


def resume(folder):
    torch.set_num_threads(1)
    prepared = checkpointed_model()
    prepared.load_state_dict(torch.load(f"{folder}/start.pt"))
    torch.manual_seed(1)
    step(prepared, images())
    torch.save(prepared.state_dict(), f"{folder}/end.pt")


@pytest.mark.slow
def test_a_checkpoint_resumes_exactly_in_a_new_process(tmp_path):
    prepared = checkpointed_model()
    step(prepared, images())
    xnnquant.freeze_batch_norm(prepared)
    torch.save(prepared.state_dict(), tmp_path / "start.pt")
    torch.manual_seed(1)
    step(prepared, images())
    script = "import sys; from tests.qat.test_qat import resume; resume(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, cwd=FIXTURES.parents[1], capture_output=True)
    assert_same_state(prepared, torch.load(tmp_path / "end.pt"))
    with pytest.raises(FileFormatError, match="version 2"):
        prepared.load_state_dict({**prepared.state_dict(), "xnnquant.version": torch.tensor(2)})


def test_an_exported_program_keeps_its_shapes():
    model, inputs = chain(conv(), norm(), nn.Dropout(0.2), nn.ReLU(), conv()).train(), images(4)
    prepared = prepare_qat(torch.export.export(model, inputs), inputs, everywhere(QAT))
    step(prepared, inputs)
    with pytest.raises(ModelError, match="Module, which trains at any size"):
        prepared(*images(3))
    assert sqnr(prepared.eval()(*inputs), convert(prepared)(*inputs)) > 38


def test_a_model_with_the_older_weight_norm_trains():
    prepared = prepare_qat(chain(nn.utils.weight_norm(conv())), inputs := images()).train()
    step(prepared, inputs)
    assert prepared.get_parameter("0.weight_g").grad.any()
    assert sqnr(prepared.eval()(*inputs), convert(prepared).module(*inputs)) > 35


def test_embeddings_train_as_they_are_deployed():
    model, inputs = chain(nn.Embedding(20, 16)), (torch.randint(20, (2, 5)),)
    prepared = prepare_qat(model, inputs)
    assert not torch.equal(prepared(*inputs), model(*inputs))
    torch.testing.assert_close(prepared(*inputs), convert(prepared).module(*inputs))
    assert convert(prepared).weights["0.weight"].data.dtype == torch.int8


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def test_autocast_and_gradient_accumulation(device):
    prepared = prepare_qat(Branching(), images(), everywhere(config(is_qat=True, learn_ranges=True))).to(device)
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16):
            sum(output.float().square().mean() for output in prepared(images()[0].to(device))).backward()
    assert all(math.isfinite(parameter.grad.sum()) for parameter in prepared.parameters())
    inputs = images()
    assert sqnr(prepared.eval()(inputs[0].to(device)).cpu(), convert(prepared)(*inputs)) > 35


@pytest.mark.slow
def test_qat_wins_back_what_ptq_loses():
    """With weights of three levels. The accuracies are measured on the runtime."""
    quantizer, lost, left = everywhere(config(True, weight_qmin=-1, weight_qmax=1)), [], []
    for seed in range(3):
        model = digits.trained(seed)
        with quietly():
            rounded = xnnquant.quantize(model, digits.example(), [digits.data()[0][:597]], quantizer=quantizer)
        prepared = digits.train(prepare_qat(model, digits.example(), quantizer), 10, 1e-2)
        # Such weights flip until the last step. An epoch at a rate of zero lets batch norm's statistics catch up.
        tuned = convert(digits.train(prepared, 1, 0))
        lost.append(digits.accuracy(model) - digits.accuracy(rounded))
        left.append(digits.accuracy(model) - digits.accuracy(tuned))
    print(f"PTQ loses {lost}, and QAT {left}")
    assert sum(lost) / 3 >= 3
    assert sum(left) <= sum(lost) / 3
