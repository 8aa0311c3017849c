"""Complex arithmetic, Fourier transforms and spectrograms become real operators with the same result."""

import pytest
import torch
import torch.nn.functional as F
from torch import fft, nn
from torch.export import Dim
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import xnnquant
from tests.kit import (
    QAT,
    STATIC,
    Net,
    OneInputNet,
    chain,
    draws,
    everywhere,
    exported,
    least_sqnr,
    program_of,
    sqnr,
)
from xnnquant.graph.marks import runs_half
from xnnquant.graph.nodes import calls_to
from xnnquant.runtime.summary import summarize

FLOAT32_DB = 110  # torch's own transforms are about 135 dB from float64's


def rewritten(model, inputs):
    """The graph, whose result is checked."""
    graph = everywhere(STATIC).transform_for_annotation(exported(model, inputs))
    expected, actual = model(*inputs), graph(*inputs)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.is_complex():
        expected, actual = torch.view_as_real(expected), torch.view_as_real(actual)
    assert sqnr(expected, actual) > FLOAT32_DB
    return graph


def complex_operators(graph):
    values = {node: node.meta.get("val") for node in graph.graph.nodes if node.op != "output"}
    return [str(node.target) for node, value in values.items() if torch.is_tensor(value) and value.is_complex()]


def parts(z):
    return torch.stack([z.real, z.imag])


def assign_to_a_corner(z, w):
    result = torch.zeros(3, 4, 8, dtype=torch.complex64)
    result[:, :2, 1:7] = z[:, :2] * w[:, 2:]
    result *= 2j
    return result


ARITHMETIC = {
    "polar": lambda z, w: torch.polar(z.abs(), w.angle()),
    "python numbers": lambda z, w: z.real * (w.real.cos() + 1j * w.real.sin()) * (2 - 3j) + 1j - (0.5 - w) / 2j,
    "exp": lambda z, w: z.exp() + torch.exp(1j * w.imag) + torch.exp(z.real + 2j),
    "quotients": lambda z, w: z / w + z.real / w + z / w.abs() + 1 / z,
    "conjugates and squares": lambda z, w: torch.sub(z.conj() * w**2, -z, alpha=2),
    "broadcast parts": lambda z, w: torch.complex(z.real[:, :1], w.imag[:1]).transpose(0, 2),
    "masks": lambda z, w: torch.where(w.real > 0, z, 1j) * (z.imag > 0) + w.masked_fill(z.real > 0, 2),
    "movement": lambda z, w: F.pad(torch.cat([*z.chunk(2, 1), w.real.flip(0)], 1).mT[1, ::2].roll(1, 0), (1, 2)),
    "sums": lambda z, w: z.sum(1) + w.mean(1) + fft.fftshift(z)[:, 0],
    "products": lambda z, w: z @ w.mT + torch.einsum("bik,bjk->bij", z, w.real.to(torch.complex64)),
    "packed": lambda z, w: torch.view_as_complex(torch.view_as_real(z).exp() * torch.view_as_real(w)[..., 1, None]),
    "assignment": assign_to_a_corner,
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic(name):
    model = Net(lambda _, x: parts(ARITHMETIC[name](torch.complex(x[0], x[1]), torch.complex(x[2], x[3]))))
    assert not complex_operators(rewritten(model, (torch.randn(4, 3, 4, 6),)))


def test_an_angle_is_right_on_the_axes_and_at_both_zeros():
    sides = torch.tensor([-1e6, -1.0, -1e-6, -0.0, 0.0, 1e-6, 0.7, 1.0, 1e6])
    inputs = tuple(each.clone() for each in torch.meshgrid(sides, sides, indexing="ij"))
    model = Net(lambda _, real, imag: torch.complex(real, imag).angle())
    torch.testing.assert_close(rewritten(model, inputs)(*inputs), model(*inputs), rtol=0, atol=1e-6)


@pytest.mark.parametrize("function", [torch.abs, torch.angle, lambda z: (z.real / z).imag])
def test_parts_whose_squares_overflow_or_vanish(function):
    real = torch.tensor([1e-30, -3e25, 2.0])
    model = Net(lambda _, x: function(torch.complex(x, x * 2)))
    torch.testing.assert_close(rewritten(model, (real,))(real), model(real), rtol=1e-5, atol=0)


TRANSFORMS = {
    "short": lambda x, z: fft.rfft(x, 15, norm="ortho") + fft.rfft(x[..., :9], 14, norm="forward"),
    "inverse": lambda x, z: fft.irfft(z, 400) + 1j * fft.irfft(z, 400, norm="ortho"),
    "odd inverse": lambda x, z: fft.irfft(z, 255, 1) + 0j,
    "complex": lambda x, z: fft.ifft(fft.fft(z, 256) * fft.fft(x, 256), 97, norm="forward"),
    "two axes": lambda x, z: fft.fft2(fft.irfft2(fft.rfft2(x[..., :20]) * 1j, (6, 21)), norm="ortho"),
    "all axes": lambda x, z: fft.ifftn(z[..., :5]) + fft.fftn(x, (6, 5)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    model = Net(lambda _, x, y: parts(TRANSFORMS[name](x, torch.complex(x, y))))
    assert not complex_operators(rewritten(model, (torch.randn(2, 6, 210), torch.randn(2, 6, 210))))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 1000), {"n_fft": 400, "hop_length": 160}),
        ((3000,), {"n_fft": 512, "win_length": 401, "normalized": True, "pad_mode": "constant"}),
        ((1, 203), {"n_fft": 15, "hop_length": 4, "center": False, "onesided": False}),
        ((1, 203), {"n_fft": 16, "hop_length": 21, "pad_mode": "replicate"}),
        ((1, 32), {"n_fft": 32, "center": False}),
    ],
)
def test_stft(shape, options):
    def forward(_, x):
        window = torch.hann_window(options.get("win_length", options["n_fft"]))
        return parts(torch.stft(x, window=window, return_complex=True, **options))

    assert not complex_operators(rewritten(Net(forward), (torch.randn(shape),)))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_stft_without_a_window_or_a_complex_result():
    def forward(_, x):
        packed = torch.stft(x, 32, win_length=20, return_complex=False)
        return packed.pow(2).sum(-1) + packed[..., 1] + packed.amax(-1)

    assert not complex_operators(rewritten(Net(forward), (torch.randn(2, 100),)))


def test_the_first_and_the_last_bin_are_exactly_real():
    """Otherwise their angles would jump between pi and -pi."""
    model = Net(lambda m, x: torch.stft(x, 400, window=m.w, return_complex=True).angle(), w=torch.hann_window(400))
    signal = torch.randn(1, 3000)
    graph = everywhere(STATIC).transform_for_annotation(exported(model, (signal,)))
    torch.testing.assert_close(graph(signal)[:, [0, -1]], model(signal)[:, [0, -1]])


@pytest.mark.filterwarnings("ignore:The length of signal is shorter")
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 201, 9), {"n_fft": 400, "hop_length": 160}),
        ((513, 3), {"n_fft": 1024, "win_length": 801, "normalized": True, "length": 500}),
        ((1, 8, 12), {"n_fft": 14, "hop_length": 4, "center": False, "length": 70}),
        ((1, 16, 12), {"n_fft": 16, "hop_length": 16, "onesided": False}),
        ((1, 16, 12), {"n_fft": 16, "return_complex": True}),
    ],
)
def test_istft(shape, options):
    def forward(m, x, y):
        signal = torch.istft(torch.complex(x, y), window=m.window, **options)
        return parts(signal) if signal.is_complex() else signal

    model = Net(forward, window=torch.hamming_window(options.get("win_length", options["n_fft"])))
    assert not complex_operators(rewritten(model, (torch.randn(shape), torch.randn(shape))))


def test_the_runtime_keeps_what_its_kernels_do_quicker():
    model = Net(lambda _, x, y: fft.irfft(fft.rfft(x) * fft.rfft(y))[:, :513] + fft.rfft(x).abs())
    graph = rewritten(model, (torch.randn(2, 1024), torch.randn(2, 1024)))
    assert set(complex_operators(graph)) == {"aten.fft_rfft.default", "aten.mul.Tensor"}


def test_a_very_long_frame_is_transformed_by_the_runtime():
    def forward(m, x):
        spectrum = torch.stft(x, 8192, window=m.window, normalized=True, return_complex=True)
        return torch.istft(spectrum * spectrum.abs(), 8192, window=m.window, normalized=True)

    graph = rewritten(Net(forward, window=torch.hann_window(8192)), (torch.randn(1, 16384),))
    assert complex_operators(graph) == ["aten.fft_rfft.default", "aten.complex.default"]


def test_an_operator_without_a_rule_stays_between_two_pairs():
    model = Net(lambda _, x: (torch.polar(x.exp(), x).sqrt() * 1j).real)
    assert complex_operators(rewritten(model, (torch.randn(4, 5),))) == ["aten.complex.default", "aten.sqrt.default"]


def enhancer(points=128, hop=48):
    """It masks a spectrogram's magnitudes, and turns its phases."""

    def forward(m, x):
        spectrum = torch.stft(x, points, hop, window=m.window, pad_mode="constant", return_complex=True)
        mask, turn = m.body((spectrum.abs() + 1e-6).log()).chunk(2, 1)
        masked = torch.polar(spectrum.abs() * mask.sigmoid(), spectrum.angle() + turn)
        return torch.istft(masked, points, hop, window=m.window)

    bins = points // 2 + 1
    body = chain(nn.Conv1d(bins, 32, 3, padding=1), nn.ReLU(), nn.Conv1d(32, 2 * bins, 1))
    return OneInputNet(forward, body=body, window=torch.hann_window(points))


@pytest.mark.slow
def test_an_enhancer_runs_in_one_delegate():
    model, samples = enhancer(), draws(2, 1000)
    program = program_of("plugin", model, samples)
    assert least_sqnr(model, program, draws(2, 1000, count=2)) > 30
    assert (summarize(program).delegates, summarize(program).operators_outside) == (1, {})


@pytest.mark.slow
def test_an_enhancer_takes_any_length():
    model = enhancer()
    samples = [(torch.randn(1, length),) for length in (1000, 700, 1500, 2000)]
    program = program_of("own", model, samples, dynamic_shapes=({1: Dim.DYNAMIC(min=300, max=2000)},))
    assert least_sqnr(model, program, [(torch.randn(1, length),) for length in (300, 1999, 960)]) > 30
    assert not [name for name in summarize(program).operators_outside if "fft" in name or "index_put" in name]


@pytest.mark.filterwarnings("ignore:Nothing was quantized")
def test_a_log_mel_front_end_keeps_its_quiet_bins():
    def forward(m, x):
        power = torch.stft(x, 256, 80, window=m.window, return_complex=True).abs() ** 2
        return (m.filters @ power).clamp(min=1e-10).log10()

    filters = torch.eye(43).repeat_interleave(3, 1)
    model = Net(forward, window=torch.hann_window(256), filters=filters)
    tones = [((torch.arange(1600) * pitch).sin()[None] + 1e-3 * torch.randn(1, 1600),) for pitch in (0.1, 0.5, 1.1, 2)]
    result = xnnquant.quantize(model, tones[0], tones)
    quiet = tones[1][0] * 0.01
    torch.testing.assert_close(result.module(quiet), model(quiet), rtol=0, atol=0.01)
    transforms = calls_to(result.module, torch.ops.aten.bmm.default)
    assert transforms
    assert not any(map(runs_half, transforms))


def test_rotary_embeddings_run_in_the_delegate():
    def forward(m, x):
        queries = torch.view_as_complex(m.fc(x).view(1, 6, 2, 4, 2))
        return m.out(torch.view_as_real(queries * m.turns[:6, None]).flatten(2))

    turns = torch.polar(torch.ones(10, 4), torch.randn(10, 4))
    model, samples = Net(forward, fc=nn.Linear(16, 16), out=nn.Linear(16, 8), turns=turns), draws(1, 6, 16)
    program = xnnquant.quantize(model, samples[0], samples).to_pte()
    assert least_sqnr(model, program, samples[:2]) > 30
    assert not summarize(program).operators_outside


@pytest.mark.parametrize("flow", ["own", "plugin"])
def test_training_passes_through_silence(flow):
    model, signal = enhancer(32, 8), F.pad(torch.randn(1, 100), (0, 100))
    model = chain(nn.Linear(200, 200, bias=False), model)
    model[0].weight.data = torch.eye(200)
    quantizer = everywhere(QAT).set_module_name("0", None)
    if flow == "own":
        prepared = xnnquant.prepare_qat(model, (signal,), quantizer)
    else:
        prepared = prepare_qat_pt2e(exported(model, (signal,)), quantizer)
    prepared(signal).square().sum().backward()
    gradients = [each.grad for each in prepared.parameters() if each.dim() > 1]
    assert all(each.isfinite().all() and each.any() for each in gradients)
    converted = xnnquant.convert(prepared).module if flow == "own" else convert_pt2e(prepared)
    assert not complex_operators(converted)
    assert sqnr(model(signal), converted(signal)) > 25
