"""Whisper as the two methods that ExecuTorch's `AsrRunner` calls. Its layers keep their names, for selectors."""

import contextlib
import copy
import os
from typing import Any

import torch
from torch import Tensor, nn

from xnnquant.errors import ConfigError, ModelError
from xnnquant.graph import scratch
from xnnquant.hub import loading
from xnnquant.hub.speech.mel import framed
from xnnquant.hub.speech.prompt import Steering
from xnnquant.hub.text import kv_cache, state

ENCODER, DECODER = "encoder", "text_decoder"
_OLDEST_TRANSFORMERS = "5.4"  # before it, Whisper's layers call their attention in another way, and return tuples


def load_whisper(model: object) -> Any:
    transformers, kind = loading.import_transformers(_OLDEST_TRANSFORMERS), None
    advice = "Pass Whisper or a fine-tune of it. For other models, use `xnnquant llm` or quantize_submodules."
    if isinstance(model, str | os.PathLike):  # before its weights are fetched
        with contextlib.suppress(OSError, ValueError):  # loading names those faults
            kind = transformers.PreTrainedConfig.get_config_dict(os.fspath(model))[0].get("model_type")
    if kind not in (None, transformers.WhisperConfig.model_type):
        raise ModelError(f"{model} is a {kind} model, and not a Whisper model. {advice}")
    loaded = loading.load_model(model, ["AutoModelForSpeechSeq2Seq"], "a Whisper model")
    if not isinstance(loaded, transformers.WhisperForConditionalGeneration):
        raise ModelError(f"{type(loaded).__name__} is not a Whisper model with an output layer. {advice}")
    loaded.set_attn_implementation("sdpa")
    return loaded


def load_processor(processor: object, model: Any, given: object) -> tuple[Any, Any]:
    """The feature extractor and the tokenizer. By default those stored with the model, or with its adapters' base."""

    def is_whispers(extractor: object) -> bool:
        return isinstance(extractor, loading.import_transformers().WhisperFeatureExtractor)

    extractor: Any = getattr(processor, "feature_extractor", None)
    if extractor is None:
        extractor, _ = loading.find_processor("AutoFeatureExtractor", is_whispers, processor, model, given)
    if not is_whispers(extractor):
        raise ConfigError(
            "There is no Whisper feature extractor for this model. Pass its WhisperProcessor as processor=, or save "
            "that into the model's folder."
        )
    encoder = model.model.encoder
    frames = encoder.max_source_positions * encoder.conv1.stride[0] * encoder.conv2.stride[0]
    if (extractor.feature_size, extractor.nb_max_frames) != (encoder.num_mel_bins, frames):
        raise ConfigError(
            f"The processor gives {extractor.feature_size} bands and {extractor.nb_max_frames} frames, and the model "
            f"takes {encoder.num_mel_bins} and {frames}. Pass the model's own processor."
        )
    extractor = copy.copy(extractor)
    extractor.dither = 0.0  # noise, which a program cannot make
    return extractor, loading.load_tokenizer(processor, model, given)


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight, layer.bias = nn.Parameter(weight.contiguous(), False), bias  # type: ignore[assignment]
    return layer


def _centred(table: Tensor) -> nn.Parameter:
    return nn.Parameter(scratch.stored(table - table.mean(0)), False)


class WhisperEncoder(nn.Module):
    """From features [1, bands, frames] to what the decoder attends to, [1, positions, width].

    The two convs are linears on their windows. So they can be dynamic, which a 1-D conv cannot, and need no data.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.geometry = loading.sharing_weights(model).model, {}
        for name in ("conv1", "conv2"):
            conv = getattr(self.model.encoder, name)
            self.geometry[name] = conv.stride[0], conv.padding[0]
            setattr(self.model.encoder, name, _linear(conv.weight.mT.flatten(1), conv.bias))
        del self.model.decoder
        self.eval()

    def forward(self, features: Tensor) -> Tensor:
        encoder, hidden = self.model.encoder, features.mT
        for name, (stride, padding) in self.geometry.items():
            layer, (_, count, width) = getattr(encoder, name), hidden.shape
            rows = nn.functional.pad(hidden, (0, 0, padding, padding)).reshape(1, -1, stride * width)
            hidden = nn.functional.gelu(layer(framed(rows, layer.in_features, count // stride)))
        hidden = hidden + encoder.embed_positions.weight
        for layer in encoder.layers:
            hidden = layer(hidden, None)
        return encoder.layer_norm(hidden)


class _CrossAttention(nn.Module):
    """Attends to the encoder's result E itself, with the key and value projections moved to the token's side.

    For each head, q (E Wk^T)^T = (q Wk) E^T, and p (E Wv^T + b) = (p E) Wv^T + b, since p sums to one. So no keys and
    values are stored, which for all layers are 8 to 64 times the size of E, and each token would have to read.
    """

    def __init__(self, own: Any) -> None:
        super().__init__()
        self.q_proj, self.v_proj, self.out_proj, self.scaling = own.q_proj, own.v_proj, own.out_proj, own.scaling
        self.k_proj = _linear(own.k_proj.weight.T, None)
        self.heads = nn.Buffer(torch.eye(own.num_heads).repeat_interleave(own.head_dim, 1))  # each one's channels

    def forward(self, hidden: Tensor, key_value_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        heads, width = self.heads.shape
        queries = (self.q_proj(hidden) * self.scaling).view(-1, 1, width) * self.heads
        weights = torch.bmm(self.k_proj(queries.view(1, -1, width)), key_value_states.mT).softmax(-1)
        values = self.v_proj(torch.bmm(weights, key_value_states)).view(-1, heads, width) * self.heads
        return self.out_proj(values.sum(1).view(1, -1, width)), None


class WhisperDecoder(nn.Module):
    """Gives the logits after tokens [1, count] that start at a position. At position 0 it reads its own start token.

    Whisper's table has a mean row that is larger than the rows' differences, and would take most of the int8 range.
    So that row is taken out. The lookup adds it again, and the logits only lose their mean, which changes no choice.
    """

    def __init__(self, model: Any, steering: Steering) -> None:
        super().__init__()
        private = loading.sharing_weights(model)
        kv_cache.register(loading.import_transformers())
        private.set_attn_implementation(kv_cache.IMPLEMENTATION)
        for layer in private.model.decoder.layers:
            layer.encoder_attn = _CrossAttention(layer.encoder_attn)
        del private.model.encoder
        table, output = private.model.decoder.embed_tokens, private.proj_out
        self.mean_row, is_tied = nn.Buffer(table.weight.mean(0)), table.weight is output.weight
        table.weight = _centred(table.weight)
        output.weight = table.weight if is_tied else _centred(output.weight)
        self.model, self.proj_out, self.steering, self.kv_cache = private.model, private.proj_out, steering, nn.Module()
        self.context = model.config.max_target_positions
        self.eval()

    def forward(self, tokens: Tensor, heard: Tensor, position: Tensor) -> Tensor:
        step = state.CacheStep(self.kv_cache, self.context, self.context, position, tokens.shape[1])
        tokens = tokens.masked_fill(step.positions[None] == 0, self.steering.start)
        # Without a mask, the model would search the positions for packed sequences.
        options = {"attention_mask": torch.ones_like(tokens), "position_ids": step.positions[None], "use_cache": False}
        with state.stepping(step):
            rows = self.model.decoder.embed_tokens(tokens) + self.mean_row
            hidden = self.model.decoder(inputs_embeds=rows, encoder_hidden_states=heard, **options).last_hidden_state
        return self.steering(self.proj_out(hidden), step.positions)
