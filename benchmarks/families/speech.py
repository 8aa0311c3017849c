"""Models of speech and sound."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.families.kit import (
    SEQ2SEQ,
    TEXT,
    TRANSFORMER,
    VOCABULARY,
    Axis,
    Input,
    Maker,
    from_module,
    from_transformers,
    with_inputs,
    words,
)

MEL_BANDS, CHUNK_FRAMES = 40, 8
WAVEFORM = {"input_values": Input((1, Axis("samples", 1280, 800, step=40)))}
FEATURE_EXTRACTOR = {
    "conv_dim": (256, 256, 256, 256),
    "conv_stride": (5, 2, 2, 2),
    "conv_kernel": (10, 3, 3, 2),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 16,
}


class StreamingConv(nn.Module):
    """A causal convolution whose left context is the end of the chunks before."""

    def __init__(self, inputs: int, outputs: int, dilation: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, 3, dilation=dilation)
        self.register_buffer("context", torch.zeros(1, inputs, 2 * dilation))

    def forward(self, chunk: Tensor) -> Tensor:
        frames = torch.cat([self.context, chunk], 2)
        self.context.copy_(frames[:, :, -self.context.shape[2] :].detach())
        return self.conv(frames).relu()


class StreamingRecognizer(nn.Module):
    """Scores one token for each chunk. Its state is in buffers, so an output depends on all the calls before it."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = StreamingConv(MEL_BANDS, 128, dilation=1), StreamingConv(128, 128, dilation=2)
        self.cell, self.head = nn.GRUCell(128 * CHUNK_FRAMES, 256), nn.Linear(256, VOCABULARY)
        self.register_buffer("hidden", torch.zeros(1, 256))

    def forward(self, chunk: Tensor) -> Tensor:
        features = self.first(chunk)
        features = features + self.second(features)
        hidden = self.cell(features.flatten(1), self.hidden)
        self.hidden.copy_(hidden.detach())
        return self.head(hidden)


class VoiceDetector(nn.Module):
    """Scores each chunk of sound, with Silero's sizes. It keeps the end of the chunk before, and the LSTM's state."""

    def __init__(self) -> None:
        super().__init__()
        sizes = (129, 128, 1), (128, 64, 2), (64, 64, 2), (64, 128, 1)
        convs = [nn.Conv1d(inputs, outputs, 3, stride, padding=1) for inputs, outputs, stride in sizes]
        self.encoder = nn.Sequential(*(nn.Sequential(conv, nn.ReLU()) for conv in convs))
        self.cell, self.head = nn.LSTMCell(128, 128), nn.Linear(128, 1)
        self.register_buffer("window", torch.hann_window(256))
        self.register_buffer("context", torch.zeros(1, 128))
        self.register_buffer("hidden", torch.zeros(1, 128))
        self.register_buffer("memory", torch.zeros(1, 128))

    def forward(self, chunk: Tensor) -> Tensor:
        sound = torch.cat([self.context, chunk], 1)
        spectrum = torch.stft(sound, 256, 128, window=self.window, center=False, return_complex=True)
        hidden, memory = self.cell(self.encoder(spectrum.abs()).flatten(1), (self.hidden, self.memory))
        self.context.copy_(chunk[:, -128:])
        self.hidden.copy_(hidden.detach())
        self.memory.copy_(memory.detach())
        return self.head(hidden.relu()).sigmoid()


class GatedLayer(nn.Module):
    """WaveNet's dilated causal layer, which returns its residual and its skip output."""

    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.conv = nn.Conv1d(channels, 2 * channels, 2, dilation=dilation)
        self.project = nn.Conv1d(channels, 2 * channels, 1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        value, gate = self.conv(functional.pad(features, (self.dilation, 0))).chunk(2, 1)
        residual, skip = self.project(value.tanh() * gate.sigmoid()).chunk(2, 1)
        return features + residual, skip


class WaveNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.widen, self.first, self.second = nn.Conv1d(1, 64, 1), GatedLayer(64, 1), GatedLayer(64, 2)
        self.head = nn.Sequential(nn.ReLU(), nn.Conv1d(64, 128, 1), nn.ReLU(), nn.Conv1d(128, 256, 1))

    def forward(self, sound: Tensor) -> Tensor:
        features, first_skip = self.first(self.widen(sound))
        _, second_skip = self.second(features)
        return self.head(first_skip + second_skip)


TASKS: dict[str, dict[str, Maker]] = {
    "speech": {
        "Wav2Vec2": from_transformers("Wav2Vec2ForCTC", WAVEFORM, **TEXT, **FEATURE_EXTRACTOR),
        "Conformer": from_transformers(
            "Wav2Vec2ConformerForCTC",
            WAVEFORM,
            **TEXT | {"num_hidden_layers": 1},
            **FEATURE_EXTRACTOR,
            conv_depthwise_kernel_size=7,
            hidden_act="swish",
        ),
        "Whisper": from_transformers(
            "WhisperForConditionalGeneration",
            # The encoder accepts only as many frames as its position table has.
            {"input_features": Input((1, 80, 96)), "decoder_input_ids": words(Axis("decoded", 8, 5))},
            **SEQ2SEQ,
            max_source_positions=48,
            pad_token_id=0,
        ),
        "Moonshine": from_transformers(
            "MoonshineForConditionalGeneration",
            {
                "input_values": Input((1, Axis("samples", 32 * 384, 20 * 384, step=384))),
                "decoder_input_ids": words(Axis("decoded", 8, 5)),
            },
            vocab_size=VOCABULARY,
            encoder_num_hidden_layers=1,
            decoder_num_hidden_layers=1,
        ),
        "WaveNet": from_module(WaveNet, Input((1, 1, Axis("samples", 512, 320)))),
    },
    "sound classification": {
        "AST": from_transformers(
            "ASTForAudioClassification",
            {"input_values": Input((1, 96, 64))},
            **TRANSFORMER,
            max_length=96,
            num_mel_bins=64,
            num_labels=100,
        )
    },
    "streaming speech": {
        "Streaming-CRNN": lambda: with_inputs(StreamingRecognizer(), Input((1, MEL_BANDS, CHUNK_FRAMES))),
        "Voice-detector": lambda: with_inputs(VoiceDetector(), Input((1, 512))),
    },
}
