"""Generating text with a program on the runtime, in the calls that ExecuTorch's `TextLLMRunner` makes."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xnnquant.backend.runtime import LoadedMethod
from xnnquant.backend.summary import method_names
from xnnquant.errors import ConfigError, FileFormatError
from xnnquant.files import PathLike
from xnnquant.tasks import chat
from xnnquant.tasks.folder import PROGRAM_FILE, TOKENIZER_FILE, reading
from xnnquant.tasks.graphs import Limits, inputs_at

_CHAT = "get_chat_template"


def runner_constants(model: Any, tokenizer: Any, limits: Limits) -> dict[str, Any]:
    """What `TextLLMRunner` asks a program, and the chat template, which only `Generator` reads."""
    constants = {
        "get_max_seq_len": limits.chunk,
        "get_max_context_len": limits.context,
        "enable_dynamic_shape": True,
        "use_kv_cache": True,
        "get_bos_id": tokenizer.bos_token_id,
        # Without any, the runner would stop at token 0.
        "get_eos_ids": chat.end_tokens(model, tokenizer) or [model.get_input_embeddings().num_embeddings],
        _CHAT: json.dumps(chat.describe_chat(tokenizer)),
    }
    return {name: value for name, value in constants.items() if value is not None}


class Stepper:
    """A loaded program, with its cache."""

    def __init__(self, program: bytes) -> None:
        self._forward = LoadedMethod(program)
        (self.chunk,), (self.context,) = map(self._forward.constant, ("get_max_seq_len", "get_max_context_len"))

    def logits(self, tokens: Sequence[int] | Tensor, position: int) -> Tensor:
        """Feed tokens that start at this position. Returns the logits of the one after them."""
        for chunk in torch.as_tensor(tokens).split(self.chunk):
            logits, position = self._forward(inputs_at(chunk, position))[0], position + len(chunk)
        return logits.reshape(-1, logits.shape[-1])[-1]

    def greedy(self, tokens: list[int], position: int = 0) -> Iterator[int]:
        """The likeliest token after these, and so on up to the end of the context."""
        while position + len(tokens) <= self.context:
            yield (token := int(self.logits(tokens, position).argmax()))
            position, tokens = position + len(tokens), [token]


class Generator(Stepper):
    def __init__(self, program: bytes, tokenizer_json: str) -> None:
        super().__init__(program)
        self.ends = set(self._forward.constant("get_eos_ids"))
        self.tokenizer = chat.restore_tokenizer(tokenizer_json, next(iter(self._forward.constant(_CHAT)), None))
        # Such a tokenizer puts a space before a reply's first word too, which the runner's file cannot strip.
        self._marks_spaces = bool(self.tokenizer.chat_template) and "Prepend" in str(
            self.tokenizer.backend_tokenizer.normalizer
        )

    @staticmethod
    def of_folder(folder: PathLike) -> "Generator":
        advice = "Name a folder that `xnnquant llm` wrote."
        with reading(folder, advice):
            program = Path(folder, PROGRAM_FILE).read_bytes()
            if not {"forward", "get_max_seq_len", "get_max_context_len"} <= set(method_names(program)):
                raise FileFormatError(f"{Path(folder, PROGRAM_FILE)} is not a language model's program. {advice}")
            return Generator(program, Path(folder, TOKENIZER_FILE).read_text(encoding="utf-8-sig"))

    def generate(
        self,
        prompt: object,
        max_new_tokens: object,
        on_text: Callable[[str], object] | None,
        system: object = None,
        thinking: object = None,
    ) -> str:
        from tokenizers.decoders import DecodeStream

        most = self.context if max_new_tokens is None else max_new_tokens
        if not isinstance(most, int) or most < 0:
            raise ConfigError(f"max_new_tokens={max_new_tokens!r} must be a whole number that is not negative.")
        if thinking is not None and not isinstance(thinking, bool):
            raise ConfigError(f"thinking={thinking!r} must be True, False or None.")
        switches = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
        tokens = chat.encode_prompt(self.tokenizer, self._conversation(prompt, system), **switches)
        if not 0 < len(tokens) <= self.context:
            raise ConfigError(
                f"The prompt has {len(tokens)} tokens, and must have from 1 to {self.context}, the program's context."
            )
        # A base model goes on within the prompt's last word, which the decoder must have seen.
        stream, pieces = (
            DecodeStream([] if self.tokenizer.chat_template else tokens, skip_special_tokens=True),
            list[str](),
        )
        for _, token in zip(range(most), self.greedy(tokens), strict=False):
            if token in self.ends:
                break
            piece = stream.step(self.tokenizer.backend_tokenizer, token) or ""
            if piece := piece if pieces or not self._marks_spaces else piece.removeprefix(" "):
                pieces.append(piece)
                if on_text:
                    on_text(piece)
        return "".join(pieces)

    def _conversation(self, prompt: object, system: object) -> str | chat.Messages:
        if not isinstance(system, str | None):
            raise ConfigError(f"The system prompt must be a string, and is a {type(system).__name__}.")
        if isinstance(prompt, str) and system is None:
            return prompt
        messages: Any = chat.turns(prompt) if isinstance(prompt, str) else prompt
        is_list = isinstance(messages, Sequence) and len(messages) > 0
        if not is_list or not all(isinstance(each, Mapping) and {"role", "content"} <= set(each) for each in messages):
            raise ConfigError("The prompt must be a string, or a list of messages that each have a role and content.")
        if not self.tokenizer.chat_template:
            raise ConfigError("This model has no chat template, so it takes only text to continue, as one string.")
        return [*[{"role": "system", "content": system}] * (system is not None), *messages]
