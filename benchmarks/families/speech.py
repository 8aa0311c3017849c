"""Models of speech and sound."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.families.kit import (
    SEQ2SEQ,
    TEXT,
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
WAVEFORM = {"input_values": Input((1, Axis("samples", 1600, 960, step=20)))}
FEATURE_EXTRACTOR = {
    "conv_dim": (16, 16),
    "conv_stride": (5, 4),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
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
        self.first, self.second = StreamingConv(MEL_BANDS, 32, dilation=1), StreamingConv(32, 32, dilation=2)
        self.cell, self.head = nn.GRUCell(32 * CHUNK_FRAMES, 32), nn.Linear(32, VOCABULARY)
        self.register_buffer("hidden", torch.zeros(1, 32))

    def forward(self, chunk: Tensor) -> Tensor:
        features = self.first(chunk)
        features = features + self.second(features)
        hidden = self.cell(features.flatten(1), self.hidden)
        self.hidden.copy_(hidden.detach())
        return self.head(hidden)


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
        self.widen, self.first, self.second = nn.Conv1d(1, 16, 1), GatedLayer(16, 1), GatedLayer(16, 2)
        self.head = nn.Sequential(nn.ReLU(), nn.Conv1d(16, 32, 1), nn.ReLU(), nn.Conv1d(32, 256, 1))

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
            **TEXT,
            **FEATURE_EXTRACTOR,
            conv_depthwise_kernel_size=7,
            hidden_act="swish",
        ),
        "Whisper": from_transformers(
            "WhisperForConditionalGeneration",
            # The encoder accepts only as many frames as its position table has.
            {"input_features": Input((1, 80, 40)), "decoder_input_ids": words(Axis("decoded", 5, 3))},
            **SEQ2SEQ,
            max_source_positions=20,
            pad_token_id=0,
        ),
        "WaveNet": from_module(WaveNet, Input((1, 1, Axis("samples", 64, 40)))),
    },
    "streaming speech": {
        "Streaming-CRNN": lambda: with_inputs(StreamingRecognizer(), Input((1, MEL_BANDS, CHUNK_FRAMES)))
    },
}
