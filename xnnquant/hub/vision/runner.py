"""Answering with a program that takes pictures: in ExecuTorch's `MultimodalRunner`, or in the calls that it makes."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from xnnquant.errors import ConfigError
from xnnquant.hub.text import chat
from xnnquant.hub.text.generation import EncodedPrompt, Generator, PromptPart, Stepper
from xnnquant.hub.text.graphs import inputs_at
from xnnquant.hub.vision.encoder import ENCODER
from xnnquant.hub.vision.methods import DECODER, TABLE
from xnnquant.hub.vision.pictures import Frame, read_picture
from xnnquant.hub.vision.prompts import PictureLayout, with_pictures
from xnnquant.runtime.multimodal import TokenRunner
from xnnquant.runtime.operators import llm_runners

_FORMAT, _VOCABULARY = "get_picture_format", "get_vocab_size"


def picture_constants(frame: Frame, layout: PictureLayout, vocabulary: int) -> dict[str, Any]:
    """What stands in for the processor, which is not in the folder. No runner reads it."""
    described = {"frame": dataclasses.asdict(frame), "layout": dataclasses.asdict(layout)}
    return {_FORMAT: json.dumps(described), _VOCABULARY: vocabulary}


class PictureStepper(Stepper):
    """The runner's calls, with their logits, which the runner does not show."""

    METHODS = (_FORMAT, ENCODER, TABLE, DECODER)  # the runner loads the last three itself, so here they wait for a use

    @functools.cached_property
    def _format(self) -> dict[str, Any]:
        return json.loads(self._loaded.constant(_FORMAT)[0])

    @functools.cached_property
    def frame(self) -> Frame:
        return Frame(**self._format["frame"])

    @functools.cached_property
    def layout(self) -> PictureLayout:
        return PictureLayout(**self._format["layout"])

    @functools.cached_property
    def _methods(self) -> dict[str, Callable[[list[Any]], list[Any]]]:
        return {name: self._loaded.sibling(name) for name in (ENCODER, TABLE, DECODER)}

    def _step(self, tokens: Tensor, position: int) -> Tensor:
        ids, start = inputs_at(tokens, position)
        return self._methods[DECODER]([*self._methods[TABLE]([ids]), start])[0]

    def feed_part(self, part: PromptPart, position: int) -> tuple[Tensor, int]:
        if not isinstance(part, Tensor):
            return super().feed_part(part, position)
        rows = self._methods[ENCODER]([part])[0]
        logits = self._methods[DECODER]([rows, torch.tensor([position])])[0]
        return logits.flatten(), self.layout.count

    def greedy_after(self, prompt: EncodedPrompt, position: int) -> Iterator[int]:
        parts = self.layout.parts(prompt.tokens, prompt.pictures, self.chunk)
        first = int(self.feed(parts, position).argmax())
        yield first
        yield from self.greedy([first], position + len(prompt.tokens))


class PictureGenerator(PictureStepper, Generator):
    RUNNER = "MultimodalRunner"
    COUNTS_EARLIER_TURNS = True

    @property
    def longest_prompt(self) -> int:
        """This runner does not prefill in chunks."""
        return self.chunk

    def app_turn(self, text: str, pictures: list[Tensor], *, is_first: bool) -> tuple[Any, EncodedPrompt]:
        if not is_first:
            sent, prompt = super().app_turn(text, pictures, is_first=False)
            return [sent] if sent else [], prompt
        rendered = text
        if pictures:
            rendered = self.layout.asking(self.tokenizer, text)
        elif self.tokenizer.chat_template:
            rendered = chat.prompt_formats(self.tokenizer, text)[0]
        before, *after = self.layout.texts(rendered)
        parts = [part for part in (before, *pictures, *after) if isinstance(part, Tensor) or part]
        return parts, EncodedPrompt(self.layout.encode(self.tokenizer, rendered), pictures)

    @functools.cached_property
    def _runner(self) -> TokenRunner:
        return TokenRunner(self._source, self._loaded.constant(_VOCABULARY)[0])

    def _encode(self, conversation: str | chat.Messages, image: object, switches: Mapping[str, bool]) -> EncodedPrompt:
        sources = [] if image is None else list(image) if isinstance(image, list | tuple) else [image]
        if self.tokenizer.chat_template:
            messages, sources = _with_sources(
                chat.turns(conversation) if isinstance(conversation, str) else conversation, sources
            )
            rendered = chat.render(self.tokenizer, messages, add_generation_prompt=True, **switches)
        else:
            rendered = self.layout.placeholder * len(sources) + str(conversation)
        tokens = self.layout.encode(self.tokenizer, rendered)
        if tokens.count(self.layout.token) != len(sources) * self.layout.count:
            raise ConfigError(
                f"The prompt marks a picture that it was not given. Leave {self.layout.placeholder!r} out of the text, "
                "and pass each picture with --image or image=."
            )
        if len(tokens) >= self.context:
            raise ConfigError(
                f"The prompt has {len(tokens)} tokens, with {self.layout.count} for each picture, and must have fewer "
                f"than {self.context}, the program's context."
            )
        return EncodedPrompt(tokens, [self.frame.around(read_picture(each)) for each in sources])

    def _reply(self, prompt: EncodedPrompt, most: int, on_token: Callable[[int], object]) -> None:
        if not llm_runners():
            super()._reply(prompt, most, on_token)
        elif most:
            parts = self.layout.parts(prompt.tokens, prompt.pictures, self.chunk)
            self._runner.generate(parts, min(most, self.context), self.ends, on_token)


def _with_sources(messages: chat.Messages, extra: list[Any]) -> tuple[chat.Messages, list[Any]]:
    """The messages with `extra` in the user's first turn, and all their pictures in order."""
    first = next((place for place, each in enumerate(messages) if each["role"] == "user"), None)
    if extra and first is None:
        raise ConfigError("A picture goes into the user's first turn, and the chat has none.")
    found, sources = [], []
    for place, message in enumerate(messages):
        if not isinstance(content := message["content"], str | list | tuple):
            raise ConfigError(
                f"A message's content must be text or a list of parts, and is a {type(content).__name__}."
            )
        parts = [each for each in content if isinstance(each, Mapping) and each.get("type") == "image"]
        own = [next((each[key] for key in ("image", "path") if key in each), None) for each in parts]
        if any(each is None for each in own):
            raise ConfigError('A picture in a message must be given as {"type": "image", "image": PATH_OR_IMAGE}.')
        added = extra if place == first else []
        found.append({**message, "content": with_pictures(content, len(added)) if added else content})
        sources += added + own
    return found, sources
