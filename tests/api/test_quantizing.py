"""The own flow's entry points, with inputs as users bring them."""

import copy
import io
import weakref

import numpy as np
import pytest
import torch
from executorch.devtools import parse_etrecord
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.backend.test.op_partitioner_demo import AddMulPartitionerDemo
from torch import nn
from torch.export import Dim
from torch.utils.data import DataLoader, TensorDataset

import xnnquant
from tests.kit import (
    DYNAMIC,
    STATIC,
    Net,
    assert_same_state,
    calibrate,
    chain,
    config,
    conv,
    everywhere,
    images,
    judge,
    lower,
    mlp,
    norm,
    precisions,
    run,
    sqnr,
    tokens,
)
from xnnquant import CalibrationError, FileFormatError, ModelError, ProgramError, XnnquantWarning, progress, quantize


def classifier():
    return chain(conv(4, 8), norm(8), nn.ReLU(), conv(8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))


def test_prepare_calibrate_convert_and_go_on(tmp_path):
    model, inputs = classifier(), images()
    before = copy.deepcopy(model.state_dict())
    prepared = calibrate(xnnquant.prepare(model, inputs, everywhere(STATIC)), inputs)
    result = xnnquant.convert(prepared)
    result.save(tmp_path / "model.pte")
    assert judge(result.module, (tmp_path / "model.pte").read_bytes(), model, inputs).is_one_delegate
    assert sqnr(model(*inputs), result(*inputs)) > 30
    assert torch.equal(run(lower(result.module, inputs), inputs)[0], result(*inputs))
    louder = (inputs[0] * 10,)
    widened = xnnquant.convert(calibrate(prepared, louder))
    assert sqnr(model(*louder), widened.module(*louder)) > sqnr(model(*louder), result.module(*louder)) + 10
    assert_same_state(model, before)


def test_chooses_static_convs_dynamic_linears_and_int8_embeddings():
    def forward(m, image, words):
        return m.encoder(m.stem(image).flatten(2).mT + m.words(words))

    stem = chain(conv(4, 16), nn.ReLU(), nn.MaxPool2d(2), conv(16, 16, stride=2))
    model = Net(forward, stem=stem, words=nn.Embedding(20, 16), encoder=nn.TransformerEncoderLayer(16, 2, 32))
    inputs = (*images(), torch.randint(20, (2, 4)))
    result = quantize(model, inputs, [inputs])
    found = precisions(result.module)
    assert [found[name] for name in ("stem.0", "stem.2:max_pool2d", "stem.3")] == ["static int8"] * 3
    assert (found["words"], found["encoder.linear1"], found["add"]) == ("int8", "dynamic int8", "float")
    assert sqnr(model(*inputs), result(*inputs)) > 30


def test_without_data_it_quantizes_what_needs_none_and_says_so():
    with pytest.warns(XnnquantWarning, match="No calibration data"):
        result = quantize(classifier(), images())
    assert not any("static" in precision for precision in precisions(result.module).values())
    assert "No calibration data" in result.report.notes[0]
    with pytest.raises(CalibrationError, match="No data has reached"):
        quantize(classifier(), images(), quantizer=everywhere(STATIC))


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        ([], "empty"),
        (5, "iterable"),
        ([torch.randn(2, 4, 8, 8), torch.full((2, 4, 8, 8), torch.nan)], "sample 1.*NaN"),
        ([torch.full((2, 4, 8, 8), -torch.inf)], "infinite"),
        ([torch.randn(2, 4, 9, 8)], r"expected torch.float32 \[2, 4, 8, 8\], got torch.float32 \[2, 4, 9, 8\]"),
        ([torch.randn(2, 4, 8, 8).double()], "float64"),
        ([{"picture": torch.randn(2, 4, 8, 8)}], "takes the inputs input"),
    ],
)
def test_bad_calibration_data(samples, cause):
    with pytest.raises(CalibrationError, match=cause):
        quantize(classifier(), images(), samples)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: classifier().train(), r"model.eval\(\)"),
        (lambda: torch.export.export(classifier().train(), images()), "training mode"),
        (lambda: quantize(classifier(), images(), [images()]).module, "already quantized"),
        (lambda: Net(lambda _, x: x if x.sum() > 0 else -x), "could not trace"),
        (lambda: "model.pt", "Expected an nn.Module"),
    ],
)
def test_bad_models(make, cause):
    with pytest.raises(ModelError, match=cause):
        quantize(make(), images(), [images()])


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


@pytest.mark.parametrize(
    "form",
    [
        lambda model, inputs: torch.export.export(model, inputs, strict=True),
        lambda model, inputs: torch.export.export(model, inputs).module(),
        lambda model, inputs: torch.export.export(model, inputs).run_decompositions(),
        lambda model, inputs: reloaded(torch.export.export(model, inputs, dynamic_shapes=({0: Dim("n", max=4)},))),
    ],
)
def test_exported_models(form):
    model, inputs = classifier(), images()
    result = quantize(form(model, inputs), inputs, [inputs], quantizer=everywhere(STATIC).set_module_name("6", DYNAMIC))
    outcome = judge(result.module, result.to_pte(), model, inputs)
    assert outcome.is_one_delegate
    assert outcome.sqnr > 30
    assert set(result.weights) == {"0.weight", "3.weight", "6.weight"}


def test_loaders_with_labels_and_other_batch_sizes_reach_every_sample():
    model, data = chain(conv()), torch.randn(7, 4, 8, 8)
    data[-1] *= 20
    loader = DataLoader(TensorDataset(data, torch.arange(7)), batch_size=3)
    result = quantize(
        model, np.zeros((2, 4, 8, 8), np.float32), loader, quantizer=everywhere(config(observer="minmax"))
    )
    assert sqnr(model(data[-2:]), result(data[-2:].numpy())) > 30


def test_a_programs_own_example_and_labels_that_are_text():
    program = torch.export.export(mlp(16, 8), tokens())
    assert quantize(program, program.example_inputs, [(*tokens(), np.array(["cat", "dog"]))]).weights
    assert xnnquant.convert(xnnquant.prepare_qat(program, program.example_inputs)).weights


def test_a_size_without_a_limit_is_named_and_the_result_can_be_copied():
    result = quantize(mlp(16, 8), tokens(), [tokens()], dynamic_shapes=({1: Dim("length")},))
    with pytest.warns(XnnquantWarning, match="Dimension 1 of 'input' has no upper bound.*6"):
        answer = result(*(inputs := tokens()))
    assert torch.equal(copy.deepcopy(result)(*inputs), answer)


def test_channels_last_and_strided_inputs():
    model = chain(conv(), nn.ReLU(), conv()).to(memory_format=torch.channels_last)
    for image in (images()[0].to(memory_format=torch.channels_last), torch.randn(2, 4, 8, 16)[..., ::2]):
        result = quantize(model, image, [image])
        assert sqnr(model(image), result(image)) > 30
        assert torch.equal(result(image), result(image.contiguous()))


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 8)

    def forward(self, pair, *, extra, double=False):
        y = self.fc(pair[0] + pair[1]["inner"])
        return {"y": 2 * y if double else y, "rest": (y.argmax(-1), None, extra + 1)}


def test_keyword_and_nested_inputs_and_outputs():
    model = Structured().eval()
    call = {"extra": torch.arange(3), "double": True, "pair": [*tokens(), {"inner": tokens()[0]}]}
    result = quantize(model, call, [{**call, "labels": 1}])
    actual, expected = result(call["pair"], double=True, extra=call["extra"]), model(**call)
    assert sqnr(expected["y"], actual["y"]) > 35
    assert actual["rest"][1] is None
    assert actual["rest"][2].tolist() == [1, 2, 3]
    with pytest.raises(ModelError, match="fixed an input at True"):
        result(**{**call, "double": False})


@pytest.mark.parametrize("start", [0.0, 0.5])
def test_a_mutable_buffer_starts_fresh_and_keeps_its_state(start):
    def forward(m, x, position):
        m.cache[:, position] = m.key(x)
        return m.out(m.cache.sum(1))

    model = Net(forward, key=nn.Linear(16, 16), out=nn.Linear(16, 8), cache=torch.full((1, 3, 16), start))
    steps = [(torch.randn(1, 1, 16), torch.tensor([index])) for index in range(3)]
    result = quantize(model, steps[0], steps, quantizer=everywhere(STATIC))
    assert (model.cache == start).all()
    for step in steps:
        assert sqnr(model(*step).detach(), result(*step)) > 25


def test_a_generator_is_read_once_and_not_held():
    alive = weakref.WeakSet()

    def stream():
        for _ in range(200):
            alive.add(sample := torch.randn(2, 6, 16))
            yield sample
        assert len(alive) <= 2
        yield 50 * tokens()[0]

    with pytest.warns(XnnquantWarning, match="poor"):  # the last sample has taken the range
        result = quantize(mlp(16, 8), tokens(), stream(), quantizer=everywhere(config(observer="minmax")))
    assert result.report.layers[0].high > 30


def test_calibration_is_a_stage(capsys):
    with progress.every_stage():
        quantize(mlp(16, 8), tokens(), [tokens()] * 3)
    assert "Calibrating" in capsys.readouterr().err


def test_the_same_inputs_give_the_same_bytes():
    model, samples = classifier(), [images() for _ in range(3)]
    assert quantize(model, samples[0], samples).to_pte() == quantize(model, samples[0], iter(samples)).to_pte()


def test_options_for_mobile_builds(tmp_path):
    inputs = (*tokens(), torch.arange(4))
    result = quantize(Net(lambda m, x, i: (m.fc(x), i + i), fc=nn.Linear(16, 8)), inputs, [inputs])
    inline = ExecutorchBackendConfig(extract_delegate_segments=False)
    program = result.to_pte(constant_methods={"classes": 8}, backend_config=inline, etrecord=tmp_path / "record")
    assert run(program, [], "classes") == [8]
    assert result.to_pte(backend_config=inline) != result.to_pte()
    assert parse_etrecord(str(tmp_path / "record")).edge_dialect_program
    # The demo backend stands for one that only the app has.
    assert b"BackendWithCompilerDemo" in result.to_pte(partitioners=[AddMulPartitionerDemo()], verify=False)


@torch.library.custom_op("xnnquant_tests::only_in_the_app", mutates_args=())
def only_in_the_app(x: torch.Tensor) -> torch.Tensor:
    return x + 1


only_in_the_app.register_fake(torch.empty_like)
OUT_VARIANT = torch.library.Library("xnnquant_tests", "FRAGMENT")
OUT_VARIANT.define("only_in_the_app.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")


def test_a_program_that_does_not_load_is_not_written(tmp_path):
    result = quantize(Net(lambda m, x: only_in_the_app(m.fc(x)), fc=nn.Linear(16, 8)), tokens(), [tokens()])
    (path := tmp_path / "model.pte").write_text("the last good program")
    with pytest.raises(ProgramError, match=r"(?s)only_in_the_app.*verify=False"):
        result.save(path)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "the last good program")]
    result.save(path, verify=False)
    assert "your kernels for xnnquant_tests::" in str(result.report)
    with pytest.raises(FileFormatError, match="folder that exists"):
        result.save(tmp_path / "missing" / "model.pte", verify=False)
