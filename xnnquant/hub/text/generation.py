"""Generating text with a program on the runtime, in the calls that ExecuTorch's `TextLLMRunner` makes."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xnnquant.errors import ConfigError, FileFormatError
from xnnquant.files import PathLike
from xnnquant.hub.folder import PROGRAM_FILE, TOKENIZER_FILE, reading
from xnnquant.hub.memory import give_back_memory
from xnnquant.hub.task import Files
from xnnquant.hub.text import chat
from xnnquant.hub.text.graphs import Limits, inputs_at
from xnnquant.runtime.loading import LoadedMethod
from xnnquant.runtime.summary import method_names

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


PromptPart = list[int] | Tensor  # tokens, or a picture


class EncodedPrompt(NamedTuple):
    tokens: list[int]
    pictures: Sequence[Tensor] = ()  # each stands for a run of those tokens


class Stepper:
    """A loaded program, with its cache."""

    METHODS: tuple[str, ...] = ("forward",)  # those that it needs, of which the first is loaded at once

    def __init__(self, program: bytes) -> None:
        self.program = program
        (self.chunk,), (self.context,) = map(self._loaded.constant, ("get_max_seq_len", "get_max_context_len"))

    @functools.cached_property
    def _loaded(self) -> LoadedMethod:
        return LoadedMethod(self.program, self.METHODS[0])

    def unload(self) -> None:
        """Give up the cache and the packed weights, until the next step."""
        vars(self).pop("_loaded", None)
        give_back_memory()

    def _step(self, tokens: Tensor, position: int) -> Tensor:
        return self._loaded(inputs_at(tokens, position))[0]

    def logits(self, tokens: Sequence[int] | Tensor, position: int) -> Tensor:
        """Feed tokens that start at this position. Returns the logits of the one after them."""
        for chunk in torch.as_tensor(tokens).split(self.chunk):
            logits, position = self._step(chunk, position), position + len(chunk)
        return logits.reshape(-1, logits.shape[-1])[-1]

    def feed(self, parts: Sequence[PromptPart], position: int = 0) -> Tensor:
        """Returns the logits of the token after them."""
        for part in parts:
            logits, count = self.feed_part(part, position)
            position += count
        return logits

    def feed_part(self, part: PromptPart, position: int) -> tuple[Tensor, int]:
        """The logits after it, and how many positions it takes."""
        return self.logits(part, position), len(part)

    def greedy_after(self, prompt: EncodedPrompt, position: int) -> Iterator[int]:
        return self.greedy(prompt.tokens, position)

    def greedy(self, tokens: list[int], position: int = 0) -> Iterator[int]:
        """The likeliest token after these, and so on up to the end of the context."""
        while position + len(tokens) <= self.context:
            yield (token := int(self.logits(tokens, position).argmax()))
            position, tokens = position + len(tokens), [token]


class Generator(Stepper):
    RUNNER = "TextLLMRunner"
    COUNTS_EARLIER_TURNS = False  # whether that runner counts them among a prompt's tokens

    def __init__(self, program: bytes, tokenizer_json: str, file: Path | None = None) -> None:
        super().__init__(program)
        self._source = file or program
        self.ends = set(self._loaded.constant("get_eos_ids"))
        self.tokenizer = chat.restore_tokenizer(tokenizer_json, next(iter(self._loaded.constant(_CHAT)), None))
        # Such a tokenizer puts a space before a reply's first word too, which the runner's file cannot strip.
        self._marks_spaces = bool(self.tokenizer.chat_template) and "Prepend" in str(
            self.tokenizer.backend_tokenizer.normalizer
        )

    @classmethod
    def of_files(cls, program: bytes, files: Files) -> "Generator":
        return cls(program, files[TOKENIZER_FILE].decode())

    @property
    def longest_prompt(self) -> int:
        return self.context

    def app_turn(self, text: str, pictures: list[Tensor], *, is_first: bool) -> tuple[Any, EncodedPrompt]:
        """What an app sends the runner for a user's text, and what the runner must make of that."""
        first, later = chat.prompt_formats(self.tokenizer, text)
        sent = first if is_first else later
        return sent, EncodedPrompt(chat.encode(self.tokenizer, sent))

    @staticmethod
    def of_folder(folder: PathLike, *others: type["Generator"]) -> "Generator":
        """A `Generator`, or the first of the `others` whose methods the program has."""
        advice, file = "Name a folder that `xnnquant llm` wrote.", Path(folder, PROGRAM_FILE)
        kinds: list[type[Generator]] = [Generator, *others]
        with reading(folder, advice):
            names = set(method_names(program := file.read_bytes()))
            for kind in kinds:
                if {*kind.METHODS, "get_max_seq_len", "get_max_context_len"} <= names:
                    return kind(program, Path(folder, TOKENIZER_FILE).read_text(encoding="utf-8-sig"), file)
        raise FileFormatError(f"{file} is not a language model's program. {advice}")

    def generate(
        self,
        prompt: object,
        max_new_tokens: object,
        on_text: Callable[[str], object] | None,
        system: object = None,
        thinking: object = None,
        image: object = None,
    ) -> str:
        from tokenizers.decoders import DecodeStream

        most = self.context if max_new_tokens is None else max_new_tokens
        if not isinstance(most, int) or most < 0:
            raise ConfigError(f"max_new_tokens={max_new_tokens!r} must be a whole number that is not negative.")
        if thinking is not None and not isinstance(thinking, bool):
            raise ConfigError(f"thinking={thinking!r} must be True, False or None.")
        switches = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
        asked = self._encode(self._conversation(prompt, system), image, switches)
        if not 0 < len(asked.tokens) <= self.context:
            raise ConfigError(
                f"The prompt has {len(asked.tokens)} tokens, and must have from 1 to {self.context}, the program's "
                "context."
            )
        # A base model goes on within the prompt's last word, which the decoder must have seen.
        stream = DecodeStream([] if self.tokenizer.chat_template else asked.tokens, skip_special_tokens=True)
        pieces = list[str]()

        def show(token: int) -> None:
            piece = stream.step(self.tokenizer.backend_tokenizer, token) or ""
            if piece := piece if pieces or not self._marks_spaces else piece.removeprefix(" "):
                pieces.append(piece)
                if on_text:
                    on_text(piece)

        self._reply(asked, most, show)
        return "".join(pieces)

    def _encode(self, conversation: str | chat.Messages, image: object, switches: Mapping[str, bool]) -> EncodedPrompt:
        if image is not None:
            raise ConfigError(
                "This program takes no pictures. Make one that does from a vision-language model, with --images or "
                "images=True."
            )
        return EncodedPrompt(chat.encode_prompt(self.tokenizer, conversation, **switches))

    def _reply(self, prompt: EncodedPrompt, most: int, on_token: Callable[[int], object]) -> None:
        for token in islice(self.greedy_after(prompt, 0), most):
            if token in self.ends:
                break
            on_token(token)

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
        if system is None:
            return list(messages)
        return [{"role": "system", "content": system}, *messages]
