"""Generating text with a program on the runtime, in the calls that ExecuTorch's `TextLLMRunner` makes."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xnnquant.backend.runtime import LoadedMethod
from xnnquant.backend.summary import summarize
from xnnquant.errors import ConfigError, FileFormatError, XnnquantError, summary
from xnnquant.files import PathLike
from xnnquant.tasks import chat
from xnnquant.tasks.graphs import chunk_of, inputs_at

PROGRAM_FILE, TOKENIZER_FILE = "model.pte", "tokenizer.json"
_CHAT = "get_chat_template"


def runner_constants(model: Any, tokenizer: Any, context: int) -> dict[str, Any]:
    """What `TextLLMRunner` asks a program, and the chat template, which only `Generator` reads."""
    constants = {
        "get_max_seq_len": chunk_of(context),
        "get_max_context_len": context,
        "enable_dynamic_shape": True,
        "use_kv_cache": True,
        "get_bos_id": tokenizer.bos_token_id,
        # Without any, the runner would stop at token 0.
        "get_eos_ids": chat.end_tokens(model, tokenizer) or [model.get_input_embeddings().num_embeddings],
        _CHAT: chat.describe_chat(tokenizer),
    }
    return {name: value for name, value in constants.items() if value is not None}


class Generator:
    def __init__(self, program: bytes, tokenizer_json: str) -> None:
        self._forward = LoadedMethod(program)
        (self.chunk,), (self.context,) = map(self._forward.constant, ("get_max_seq_len", "get_max_context_len"))
        self._ends = set(self._forward.constant("get_eos_ids"))
        self.tokenizer = chat.restore_tokenizer(tokenizer_json, next(iter(self._forward.constant(_CHAT)), None))

    @staticmethod
    def of_folder(folder: PathLike) -> "Generator":
        advice = "Name a folder that `xnnquant llm` wrote."
        try:
            program = Path(folder, PROGRAM_FILE).read_bytes()
            if not {"forward", "get_max_seq_len", "get_max_context_len"} <= set(summarize(program).methods):
                raise FileFormatError(f"{Path(folder, PROGRAM_FILE)} is not a language model's program. {advice}")
            return Generator(program, Path(folder, TOKENIZER_FILE).read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise FileFormatError(f"Cannot read {error.filename}: {error.strerror}. {advice}") from error
        except XnnquantError:
            raise
        except Exception as error:  # tokenizers raises nothing narrower
            raise FileFormatError(f"A file in {folder} is damaged. {advice} {summary(error, 200)}") from error

    def logits(self, tokens: Sequence[int] | Tensor, position: int) -> Tensor:
        """Feed tokens that start at this position. Returns the logits of the one after them."""
        for chunk in torch.as_tensor(tokens).split(self.chunk):
            logits, position = self._forward(inputs_at(chunk, position))[0], position + len(chunk)
        return logits.reshape(-1, logits.shape[-1])[-1]

    def generate(self, prompt: object, max_new_tokens: object, on_text: Callable[[str], object] | None) -> str:
        from tokenizers.decoders import DecodeStream

        if not isinstance(prompt, str):
            raise ConfigError(f"The prompt must be a string, and is a {type(prompt).__name__}.")
        most = self.context if max_new_tokens is None else max_new_tokens
        if not isinstance(most, int) or most < 0:
            raise ConfigError(f"max_new_tokens={max_new_tokens!r} must be a whole number that is not negative.")
        tokens = chat.encode_prompt(self.tokenizer, prompt)
        if not 0 < len(tokens) <= self.context:
            raise ConfigError(
                f"The prompt has {len(tokens)} tokens, and must have from 1 to {self.context}, the program's context."
            )
        # A base model goes on within the prompt's last word, which the decoder must have seen.
        stream, pieces = DecodeStream([] if self.tokenizer.chat_template else tokens, skip_special_tokens=True), []
        for _, token in zip(range(most), self._greedy(tokens), strict=False):
            if piece := stream.step(self.tokenizer.backend_tokenizer, token):
                pieces.append(piece)
                if on_text:
                    on_text(piece)
        return "".join(pieces)

    def _greedy(self, tokens: list[int]) -> Iterator[int]:
        position = 0
        while position + len(tokens) <= self.context:
            token = int(self.logits(tokens, position).argmax())
            if token in self._ends:
                return
            yield token
            position, tokens = position + len(tokens), [token]
