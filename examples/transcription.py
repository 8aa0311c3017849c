"""Turn Whisper into one program with an encoder and a cached decoder, and transcribe speech on the runtime.

`encode` returns the keys and values of cross-attention, once for each clip, and `decode` takes them with each token.
The methods share no state, so the program runs in the `Module` of Kotlin and Swift.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from executorch.runtime import Runtime
from scipy import signal
from scipy.io import wavfile
from torch import Tensor, nn
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import xnnquant

MOST_TOKENS = 128
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
# The decoder then reads the encoder's results where they lie. By default, each call would copy them.
BACKEND_CONFIG = ExecutorchBackendConfig(memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False))


class Cache(nn.Module):
    """The keys and values of the tokens so far. They are buffers, which `decode` keeps from call to call."""

    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        sizes = attention.num_heads, MOST_TOKENS, attention.head_dim
        self.keys, self.values = (nn.Buffer(torch.zeros(sizes)) for _ in range(2))


def by_head(attention: nn.Module, rows: Tensor) -> Tensor:
    return rows.view(len(rows), attention.num_heads, -1).transpose(0, 1)


def attend(attention: nn.Module, row: Tensor, keys: Tensor, values: Tensor, bias: Tensor | float = 0.0) -> Tensor:
    scores = keys @ by_head(attention, attention.q_proj(row) * attention.scaling).mT
    return attention.out_proj(((scores.mT + bias).softmax(-1) @ values).view(1, -1))


class Transcriber(nn.Module):
    def __init__(self, whisper: WhisperForConditionalGeneration, prompt: list[int]) -> None:
        super().__init__()
        self.encoder, self.decoder, self.head = whisper.model.encoder, whisper.model.decoder, whisper.proj_out
        self.prompt, self.end = prompt, whisper.config.eos_token_id
        self.caches = nn.ModuleList(Cache(layer.self_attn) for layer in self.decoder.layers)
        self.eval()

    def encode(self, features: Tensor) -> list[Tensor]:
        """The keys and then the values, for each layer of the decoder."""
        sound = self.encoder(features).last_hidden_state[0]
        crosses = [layer.encoder_attn for layer in self.decoder.layers]
        return [
            by_head(each, project(sound)).contiguous() for each in crosses for project in (each.k_proj, each.v_proj)
        ]

    def decode(self, token: Tensor, position: Tensor, heard: list[Tensor]) -> Tensor:
        """The next token's logits. What an earlier clip left beyond `position` is masked, so nothing needs a reset."""
        hidden = self.decoder.embed_tokens(token) + nn.functional.embedding(
            position, self.decoder.embed_positions.weight
        )
        bias = torch.where(torch.arange(MOST_TOKENS) <= position, 0.0, -torch.inf)
        for layer, cache, keys, values in zip(self.decoder.layers, self.caches, heard[::2], heard[1::2], strict=True):
            own, normed = layer.self_attn, layer.self_attn_layer_norm(hidden)
            cache.keys[:, position] = by_head(own, own.k_proj(normed))
            cache.values[:, position] = by_head(own, own.v_proj(normed))
            hidden = hidden + attend(own, normed, cache.keys, cache.values, bias)
            hidden = hidden + attend(layer.encoder_attn, layer.encoder_attn_layer_norm(hidden), keys, values)
            hidden = hidden + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))
        return self.head(self.decoder.layer_norm(hidden))

    def forward(self, features: Tensor) -> list[int]:
        return self.transcribe(features, self.encode, self.decode)

    def transcribe(self, features: Tensor, encode: Callable, decode: Callable) -> list[int]:
        """The loop that an app would have, around any implementation of the two methods."""
        heard, tokens = encode(features), list(self.prompt)
        for position in range(MOST_TOKENS):
            logits = decode(torch.tensor([tokens[position]]), torch.tensor([position]), heard)
            if position == len(tokens) - 1:
                tokens.append(int(logits.argmax()))
            if tokens[-1] == self.end:
                break
        return tokens


def features_of(path: Path, processor: WhisperProcessor) -> Tensor:
    extractor, (rate, sound) = processor.feature_extractor, wavfile.read(path)
    sound = sound.reshape(len(sound), -1).mean(1) / (32768 if sound.dtype == "int16" else 1)
    sound = signal.resample_poly(sound, extractor.sampling_rate, rate)
    return extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="pt")["input_features"]


def load(name: str) -> tuple[Transcriber, WhisperProcessor]:
    processor = WhisperProcessor.from_pretrained(name)
    prompt = processor.tokenizer.convert_tokens_to_ids(PROMPT)
    return Transcriber(WhisperForConditionalGeneration.from_pretrained(name), prompt), processor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, nargs="+", help="WAV files of English speech, 16-bit or float")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a Hugging Face name, or a folder")
    parser.add_argument("--output", type=Path, default=Path("whisper.pte"))
    arguments = parser.parse_args()
    model, processor = load(arguments.model)
    clips = [features_of(path, processor) for path in arguments.clips]

    parts = xnnquant.quantize_submodules(model, ["encode", "decode"], clips)
    parts.save(arguments.output, backend_config=BACKEND_CONFIG)
    print(f"Wrote {arguments.output}, {arguments.output.stat().st_size / 1e6:.1f} MB")

    program = Runtime.get().load_program(arguments.output)
    encode, decode = program.load_method("encode"), program.load_method("decode")
    for path, clip in zip(arguments.clips, clips, strict=True):
        tokens = model.transcribe(
            clip, lambda x: encode.execute([x]), lambda token, at, heard: decode.execute([token, at, *heard])[0]
        )
        print(f"{path.name}: {processor.decode(tokens, skip_special_tokens=True).strip()}")


if __name__ == "__main__":
    main()
