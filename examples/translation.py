"""Turn T5 into one program with an encoder and a cached decoder, and translate on the runtime.

`encode` returns what cross-attention needs, once for each sentence, and `decode` takes that with each token. The
methods share no state, so the program runs in the `Module` of Kotlin and Swift.

The encoder's lookup, the decoder's lookup and the output layer have one table, which the program stores once.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from executorch.runtime import Runtime
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedTokenizerBase, T5ForConditionalGeneration

import xnnquant

MOST_TOKENS = 64  # of the source, which is padded to this, and of the translation
# The decoder then reads the encoder's results where they lie. By default, each call would copy them.
BACKEND_CONFIG = ExecutorchBackendConfig(memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False))


class Cache(nn.Module):
    """The keys and values of the tokens so far. They are buffers, which `decode` keeps from call to call."""

    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.keys, self.values = (nn.Buffer(torch.zeros(heads, MOST_TOKENS, width)) for _ in range(2))


def by_head(attention: nn.Module, rows: Tensor) -> Tensor:
    return rows.view(len(rows), attention.n_heads, -1).transpose(0, 1)


def attend(attention: nn.Module, row: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    scores = keys @ by_head(attention, attention.q(row)).mT
    return attention.o(((scores.mT + bias).softmax(-1) @ values).view(1, -1))


class Translator(nn.Module):
    def __init__(self, t5: T5ForConditionalGeneration) -> None:
        super().__init__()
        self.encoder, self.decoder, self.head, config = t5.encoder, t5.decoder, t5.lm_head, t5.config
        self.pad, self.end = config.pad_token_id, config.eos_token_id
        self.factor = config.d_model**-0.5 if config.scale_decoder_outputs else 1.0
        self.caches = nn.ModuleList(Cache(config.num_heads, config.d_kv) for _ in self.decoder.block)
        relative = self.decoder.block[0].layer[0].SelfAttention.compute_bias(MOST_TOKENS, MOST_TOKENS)[0].detach()
        self.position_bias = nn.Buffer(relative + nn.Transformer.generate_square_subsequent_mask(MOST_TOKENS))
        self.eval()

    def encode(self, tokens: Tensor) -> list[Tensor]:
        """Which tokens are padding, and then the keys and the values for each block of the decoder."""
        source = self.encoder(tokens[None], attention_mask=(tokens != self.pad)[None]).last_hidden_state[0]
        crosses = [block.layer[1].EncDecAttention for block in self.decoder.block]
        memory = [by_head(each, project(source)).contiguous() for each in crosses for project in (each.k, each.v)]
        return [(tokens == self.pad).float(), *memory]

    def decode(self, token: Tensor, position: Tensor, read: list[Tensor]) -> Tensor:
        """The next token's logits. What an earlier sentence left beyond `position` is masked, so it needs no reset."""
        hidden, bias, padding_bias = self.decoder.embed_tokens(token), self.position_bias[:, position], -1e9 * read[0]
        for block, cache, keys, values in zip(self.decoder.block, self.caches, read[1::2], read[2::2], strict=True):
            first, second, feed_forward = block.layer
            own, normed = first.SelfAttention, first.layer_norm(hidden)
            cache.keys[:, position] = by_head(own, own.k(normed))
            cache.values[:, position] = by_head(own, own.v(normed))
            hidden = hidden + attend(own, normed, cache.keys, cache.values, bias)
            hidden = hidden + attend(second.EncDecAttention, second.layer_norm(hidden), keys, values, padding_bias)
            hidden = feed_forward(hidden)
        return self.head(self.decoder.final_layer_norm(hidden) * self.factor)

    def forward(self, tokens: Tensor) -> list[int]:
        return self.translate(tokens, self.encode, self.decode)

    def translate(self, source: Tensor, encode: Callable, decode: Callable) -> list[int]:
        """The loop that an app would have, around any implementation of the two methods."""
        read, tokens = encode(source), [self.pad]
        while len(tokens) <= MOST_TOKENS and tokens[-1] != self.end:
            tokens.append(int(decode(torch.tensor(tokens[-1:]), torch.tensor([len(tokens) - 1]), read).argmax()))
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

    parts = xnnquant.quantize_submodules(model, ["encode", "decode"], sources)
    parts.save(arguments.output, backend_config=BACKEND_CONFIG)
    print(f"Wrote {arguments.output}, {arguments.output.stat().st_size / 1e6:.1f} MB")

    program = Runtime.get().load_program(arguments.output)
    encode, decode = program.load_method("encode"), program.load_method("decode")
    for source in sources:
        tokens = model.translate(
            source, lambda x: encode.execute([x]), lambda token, at, read: decode.execute([token, at, *read])[0]
        )
        print(tokenizer.decode(tokens, skip_special_tokens=True))


if __name__ == "__main__":
    main()
