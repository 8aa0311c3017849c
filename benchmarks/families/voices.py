"""Models whose output is sound."""

import dataclasses

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional

from benchmarks.families.kit import VOCABULARY, Axis, Family, Input, Maker, from_module, with_inputs, words

MEL_BANDS = 80
FRAMES = Axis("frames", 24, 16)
UPSAMPLER = {
    "upsample_initial_channel": 128,
    "upsample_rates": [8, 4],
    "upsample_kernel_sizes": [16, 8],
    "resblock_kernel_sizes": [3, 7],
    "resblock_dilation_sizes": [[1], [3]],
}
PHONEMES, MOST_FRAMES = Axis("phonemes", 16, 10), 48
CODEBOOK = 64


def with_lively_convs(model: nn.Module) -> nn.Module:
    """transformers starts its convs so small that the signal fades, and only the biases reach the output."""
    for module in model.modules():
        if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
    return model.eval()


def hifi_gan() -> Family:
    config = transformers.SpeechT5HifiGanConfig(**UPSAMPLER)
    model = with_lively_convs(transformers.SpeechT5HifiGan(config))
    return with_inputs(model, Input((1, FRAMES, MEL_BANDS)))


class Vits(nn.Module):
    """The library's parts, joined so that they export: the number of frames has a bound, and there is no noise.

    The durations that it speaks are an input, since a predicted one that rounds otherwise would shift all the sound.
    """

    def __init__(self) -> None:
        super().__init__()
        config = transformers.VitsConfig(
            vocab_size=VOCABULARY,
            num_hidden_layers=1,
            use_stochastic_duration_prediction=False,
            prior_encoder_num_flows=1,
            prior_encoder_num_wavenet_layers=2,
            **UPSAMPLER,
        )
        model = with_lively_convs(transformers.VitsModel(config))
        self.text_encoder, self.duration_predictor = model.text_encoder, model.duration_predictor
        self.flow, self.decoder = model.flow, model.decoder

    def forward(self, phonemes: Tensor, durations: Tensor) -> tuple[Tensor, Tensor]:
        mask = torch.ones_like(phonemes, dtype=torch.float32).unsqueeze(-1)
        encoded = self.text_encoder(input_ids=phonemes, padding_mask=mask)
        log_durations = self.duration_predictor(encoded.last_hidden_state.mT, mask.mT)
        ends = durations.cumsum(1)
        count = durations.sum().item()
        torch._check(count >= 2)
        torch._check(count <= MOST_FRAMES)
        frames = torch.arange(count)[None, :, None]
        alignment = (frames < ends[:, None]) & (frames >= (ends - durations)[:, None])
        latents = (alignment.float() @ encoded.prior_means).mT
        latents = self.flow(latents, torch.ones(1, 1, count), reverse=True)
        return self.decoder(latents), log_durations


def vits() -> Family:
    durations = Input((1, PHONEMES), lambda shape: torch.randint(1, MOST_FRAMES // PHONEMES.larger + 1, shape))
    family = with_inputs(Vits(), words(PHONEMES), durations)
    # Export cannot prove that the relative attention's views suit each length. A named Dim would demand that.
    length = {1: Dim.DYNAMIC(min=PHONEMES.smaller, max=PHONEMES.larger)}
    return dataclasses.replace(family, dynamic_shapes=(length, length))


class ConvNextBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv1d(width, width, 7, padding=3, groups=width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width)
        )
        self.factor = nn.Parameter(torch.full([width], 0.5))

    def forward(self, features: Tensor) -> Tensor:
        return features + (self.factor * self.mix(self.depthwise(features).mT)).mT


class Vocos(nn.Module):
    """Predicts each frame's magnitudes and phases, and leaves the rest to `istft`."""

    def __init__(self, width: int = 384, window: int = 512) -> None:
        super().__init__()
        self.embed = nn.Conv1d(MEL_BANDS, width, 7, padding=3)
        self.blocks = nn.Sequential(ConvNextBlock(width), ConvNextBlock(width))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, window + 2))
        self.register_buffer("window", torch.hann_window(window))

    def forward(self, mel: Tensor) -> Tensor:
        log_magnitude, phase = self.head(self.blocks(self.embed(mel)).mT).mT.chunk(2, 1)
        spectrum = log_magnitude.exp().clamp(max=100) * (phase.cos() + 1j * phase.sin())
        return torch.istft(spectrum, len(self.window), len(self.window) // 4, window=self.window)


class Enhancer(nn.Module):
    """Takes the noise out of speech, by a mask that a GRU puts on its spectrum."""

    def __init__(self, width: int = 256, window: int = 320) -> None:
        super().__init__()
        bins = window // 2 + 1
        self.embed, self.gru = nn.Linear(bins, width), nn.GRU(width, width, batch_first=True)
        self.mask = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, bins), nn.Sigmoid())
        self.register_buffer("window", torch.hann_window(window))

    def forward(self, sound: Tensor) -> Tensor:
        size, hop = len(self.window), len(self.window) // 2
        spectrum = torch.stft(sound, size, hop, window=self.window, return_complex=True)
        features, _ = self.gru(functional.relu(self.embed(spectrum.abs().log1p().mT)))
        return torch.istft(spectrum * self.mask(features).mT, size, hop, window=self.window)


class Codec(nn.Module):
    """Encodes one sound, and decodes the codes of another. Random codebooks would make each choice a near tie."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.encoder, self.quantizer, self.decoder = model.encoder, model.quantizer, model.decoder

    def forward(self, sound: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        if hasattr(self.quantizer, "from_codes"):
            latents = self.quantizer.from_codes(codes)[0]
        else:
            latents = self.quantizer.decode(codes.transpose(0, 1))
        return self.encoder(sound), self.decoder(latents)


def codes(frames: int | Axis) -> Input:
    return Input((1, 2, frames), lambda shape: torch.randint(CODEBOOK, shape))


def encodec() -> Family:
    """Lowering unrolls the LSTMs, so the frames are few and their number is fixed."""
    config = transformers.EncodecConfig(
        upsampling_ratios=[8, 5], hidden_size=64, num_lstm_layers=1, codebook_size=CODEBOOK, target_bandwidths=[12.0]
    )
    model = transformers.EncodecModel(config)
    for layer in model.quantizer.layers:
        nn.init.normal_(layer.codebook.embed)
    for module in model.modules():
        if hasattr(module, "padding_total"):
            # The library computes its padding with tensors, which does not export. Whole frames need none at their end.
            padding = int(module.padding_total)
            del module.padding_total
            module.padding_total = padding
            module._get_extra_padding_for_conv1d = lambda _: 0
    return with_inputs(Codec(model), Input((1, 1, 8 * 40)), codes(8))


def dac() -> Family:
    config = transformers.DacConfig(
        encoder_hidden_size=64, downsampling_ratios=[4], decoder_hidden_size=192, n_codebooks=2, codebook_size=CODEBOOK
    )
    model = with_lively_convs(transformers.DacModel(config))
    for quantizer in model.quantizer.quantizers:
        nn.init.normal_(quantizer.codebook.weight, std=0.2)
    return with_inputs(Codec(model), Input((1, 1, 4 * 64)), codes(64))


TASKS: dict[str, dict[str, Maker]] = {
    "speech synthesis": {"VITS": vits},
    "vocoder": {"HiFi-GAN": hifi_gan, "Vocos": from_module(Vocos, Input((1, MEL_BANDS, Axis("frames", 64, 40))))},
    "speech enhancement": {"NSNet": from_module(Enhancer, Input((1, 7 * 160)))},
    "audio codec": {"EnCodec": encodec, "DAC": dac},
}
