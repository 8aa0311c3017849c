"""Turn T5 into one program with an encoder and a cached decoder, and translate on the runtime.

The encoder's lookup, the decoder's lookup and the output layer have one table, which the program stores once.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from executorch.runtime import Runtime
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedTokenizerBase, T5ForConditionalGeneration

import xnnquant

MOST_TOKENS = 64  # of the source, which is padded to this, and of the translation


class Memory(nn.Module):
    """The keys and values that one attention layer looks at. They are buffers, so all methods share them."""

    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.keys, self.values = (nn.Buffer(torch.zeros(heads, MOST_TOKENS, width)) for _ in range(2))

    def by_head(self, rows: Tensor) -> Tensor:
        return rows.view(len(rows), len(self.keys), -1).transpose(0, 1)

    def attend(self, query: Tensor, bias: Tensor) -> Tensor:
        return ((self.by_head(query) @ self.keys.mT + bias).softmax(-1) @ self.values).view(1, -1)


class Translator(nn.Module):
    def __init__(self, t5: T5ForConditionalGeneration) -> None:
        super().__init__()
        self.encoder, self.decoder, self.head, config = t5.encoder, t5.decoder, t5.lm_head, t5.config
        self.pad, self.end = config.pad_token_id, config.eos_token_id
        self.factor = config.d_model**-0.5 if config.scale_decoder_outputs else 1.0
        self.read, self.said = (
            nn.ModuleList(Memory(config.num_heads, config.d_kv) for _ in self.decoder.block) for _ in range(2)
        )
        self.padding_bias = nn.Buffer(torch.zeros(MOST_TOKENS))
        relative = self.decoder.block[0].layer[0].SelfAttention.compute_bias(MOST_TOKENS, MOST_TOKENS)[0].detach()
        self.position_bias = nn.Buffer(relative + nn.Transformer.generate_square_subsequent_mask(MOST_TOKENS))
        self.eval()

    def encode(self, tokens: Tensor) -> None:
        source = self.encoder(tokens[None], attention_mask=(tokens != self.pad)[None]).last_hidden_state[0]
        self.padding_bias.copy_(torch.where(tokens != self.pad, 0.0, -1e9))
        for block, read in zip(self.decoder.block, self.read, strict=True):
            read.keys.copy_(read.by_head(block.layer[1].EncDecAttention.k(source)))
            read.values.copy_(read.by_head(block.layer[1].EncDecAttention.v(source)))

    def decode(self, token: Tensor, position: Tensor) -> Tensor:
        hidden, bias = self.decoder.embed_tokens(token), self.position_bias[:, position]
        for block, read, said in zip(self.decoder.block, self.read, self.said, strict=True):
            first, second, feed_forward = block.layer
            own, cross, normed = first.SelfAttention, second.EncDecAttention, first.layer_norm(hidden)
            said.keys[:, position] = said.by_head(own.k(normed))
            said.values[:, position] = said.by_head(own.v(normed))
            hidden = hidden + own.o(said.attend(own.q(normed), bias))
            hidden = feed_forward(hidden + cross.o(read.attend(cross.q(second.layer_norm(hidden)), self.padding_bias)))
        return self.head(self.decoder.final_layer_norm(hidden) * self.factor)

    def forward(self, tokens: Tensor) -> list[int]:
        return self.translate(tokens, self.encode, self.decode)

    def translate(self, source: Tensor, encode: Callable[..., object], decode: Callable[..., Tensor]) -> list[int]:
        """The loop that an app would have, around any implementation of the two methods."""
        encode(source)
        tokens = [self.pad]
        while len(tokens) <= MOST_TOKENS and tokens[-1] != self.end:
            tokens.append(int(decode(torch.tensor(tokens[-1:]), torch.tensor([len(tokens) - 1])).argmax()))
        return tokens


def tokens_of(sentence: str, tokenizer: PreTrainedTokenizerBase) -> Tensor:
    text = f"translate English to German: {sentence}"
    return torch.tensor(tokenizer(text, padding="max_length", truncation=True, max_length=MOST_TOKENS)["input_ids"])


def load(name: str) -> tuple[Translator, PreTrainedTokenizerBase]:
    return Translator(T5ForConditionalGeneration.from_pretrained(name)), AutoTokenizer.from_pretrained(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="+", help="English sentences to calibrate on and to translate")
    parser.add_argument("--model", default="google-t5/t5-small", help="a Hugging Face name, or a folder")
    parser.add_argument("--output", type=Path, default=Path("t5.pte"))
    arguments = parser.parse_args()
    model, tokenizer = load(arguments.model)
    sources = [tokens_of(sentence, tokenizer) for sentence in arguments.sentences]

    xnnquant.quantize_submodules(model, ["encode", "decode"], sources).save(arguments.output)
    print(f"Wrote {arguments.output}, {arguments.output.stat().st_size / 1e6:.1f} MB")

    program = Runtime.get().load_program(arguments.output)
    encode, decode = program.load_method("encode"), program.load_method("decode")
    for source in sources:
        tokens = model.translate(
            source, lambda *inputs: encode.execute(inputs), lambda *inputs: decode.execute(inputs)[0]
        )
        print(tokenizer.decode(tokens, skip_special_tokens=True))


if __name__ == "__main__":
    main()
