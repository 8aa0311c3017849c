"""Turn Whisper into one program with an encoder and a cached decoder, and transcribe speech on the runtime.

`encode` computes the keys and values of cross-attention, once for each clip. `decode` reads them for each token.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from executorch.runtime import Runtime
from scipy import signal
from scipy.io import wavfile
from torch import Tensor, nn
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import xnnquant

MOST_TOKENS = 128
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


class Memory(nn.Module):
    """The keys and values that one attention layer looks at. They are buffers, so all methods share them."""

    def __init__(self, attention: nn.Module, length: int) -> None:
        super().__init__()
        self.heads, self.scaling = attention.num_heads, attention.scaling
        self.keys, self.values = (nn.Buffer(torch.zeros(self.heads, length, attention.head_dim)) for _ in range(2))

    def by_head(self, rows: Tensor) -> Tensor:
        return rows.view(len(rows), self.heads, -1).transpose(0, 1)

    def attend(self, query: Tensor, bias: Tensor | float = 0.0) -> Tensor:
        scores = self.keys @ self.by_head(query * self.scaling).mT
        return ((scores.mT + bias).softmax(-1) @ self.values).view(1, -1)


class Transcriber(nn.Module):
    def __init__(self, whisper: WhisperForConditionalGeneration, prompt: list[int]) -> None:
        super().__init__()
        self.encoder, self.decoder, self.head = whisper.model.encoder, whisper.model.decoder, whisper.proj_out
        self.prompt, self.end = prompt, whisper.config.eos_token_id
        frames = whisper.config.max_source_positions
        self.heard = nn.ModuleList(Memory(layer.encoder_attn, frames) for layer in self.decoder.layers)
        self.said = nn.ModuleList(Memory(layer.self_attn, MOST_TOKENS) for layer in self.decoder.layers)
        self.eval()

    def encode(self, features: Tensor) -> None:
        sound = self.encoder(features).last_hidden_state[0]
        for layer, heard in zip(self.decoder.layers, self.heard, strict=True):
            heard.keys.copy_(heard.by_head(layer.encoder_attn.k_proj(sound)))
            heard.values.copy_(heard.by_head(layer.encoder_attn.v_proj(sound)))

    def decode(self, token: Tensor, position: Tensor) -> Tensor:
        """The next token's logits. What an earlier clip left beyond `position` is masked, so nothing needs a reset."""
        hidden = self.decoder.embed_tokens(token) + nn.functional.embedding(
            position, self.decoder.embed_positions.weight
        )
        bias = torch.where(torch.arange(MOST_TOKENS) <= position, 0.0, -torch.inf)
        for layer, heard, said in zip(self.decoder.layers, self.heard, self.said, strict=True):
            own, cross, normed = layer.self_attn, layer.encoder_attn, layer.self_attn_layer_norm(hidden)
            said.keys[:, position] = said.by_head(own.k_proj(normed))
            said.values[:, position] = said.by_head(own.v_proj(normed))
            hidden = hidden + own.out_proj(said.attend(own.q_proj(normed), bias))
            hidden = hidden + cross.out_proj(heard.attend(cross.q_proj(layer.encoder_attn_layer_norm(hidden))))
            hidden = hidden + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))
        return self.head(self.decoder.layer_norm(hidden))

    def forward(self, features: Tensor) -> list[int]:
        return self.transcribe(features, self.encode, self.decode)

    def transcribe(self, features: Tensor, encode: Callable[..., object], decode: Callable[..., Tensor]) -> list[int]:
        """The loop that an app would have, around any implementation of the two methods."""
        encode(features)
        tokens = list(self.prompt)
        for position in range(MOST_TOKENS):
            logits = decode(torch.tensor([tokens[position]]), torch.tensor([position]))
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

    xnnquant.quantize_submodules(model, ["encode", "decode"], clips).save(arguments.output)
    print(f"Wrote {arguments.output}, {arguments.output.stat().st_size / 1e6:.1f} MB")

    program = Runtime.get().load_program(arguments.output)
    encode, decode = program.load_method("encode"), program.load_method("decode")
    for path, clip in zip(arguments.clips, clips, strict=True):
        tokens = model.transcribe(
            clip, lambda *inputs: encode.execute(inputs), lambda *inputs: decode.execute(inputs)[0]
        )
        print(f"{path.name}: {processor.decode(tokens, skip_special_tokens=True).strip()}")


if __name__ == "__main__":
    main()
