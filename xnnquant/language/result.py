"""What `quantize_language_model` returns."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from xnnquant import progress
from xnnquant.api.results import Deployable
from xnnquant.capture.exporting import FORWARD
from xnnquant.errors import FileFormatError
from xnnquant.files import PathLike, write_together
from xnnquant.graph.attributes import state_of
from xnnquant.graph.tracing import takes_turns
from xnnquant.language.generation import PROGRAM_FILE, TOKENIZER_FILE, Generator
from xnnquant.language.memory import give_back_memory
from xnnquant.language.scoring import ScoredText, score
from xnnquant.program.program import Program
from xnnquant.report.report import Report, build_report


class QuantizedLanguageModel(Deployable):
    """A language model as a program for ExecuTorch's `TextLLMRunner`. `quantize_language_model` makes one."""

    def __init__(self, program: Program, tokenizer_json: str, held_out: Sequence[ScoredText]) -> None:
        self._program, self._tokenizer_json = program, tokenizer_json
        self._held_out = held_out

    def __getstate__(self) -> dict[str, Any]:
        return {name: item for name, item in vars(self).items() if name != "_generator"}  # made on use

    @takes_turns
    def generate(
        self, prompt: str, max_new_tokens: int | None = 256, *, on_text: Callable[[str], object] | None = None
    ) -> str:
        """The model's reply, from the runtime, with the likeliest token at each step.

        The prompt is a user's turn if the tokenizer has a chat template, and otherwise text to continue. The reply
        stops at the end of the turn, after `max_new_tokens`, or at the end of the context.

        Args:
            on_text: Gets each piece of the reply as soon as it is made.
        """
        return self._generator.generate(prompt, max_new_tokens, on_text)

    @functools.cached_property
    def _generator(self) -> Generator:
        return Generator(self._program.build().program, self._tokenizer_json)

    @functools.cached_property
    @takes_turns
    def report(self) -> Report:
        """KL, agreement and perplexity against float, size and speed, and then each layer's precision and error."""
        size = len(self._program.build().program)
        with progress.stage("Measuring"):
            give_back_memory()
            cache = sum(each.nbytes for each in state_of(self._program.graphs[FORWARD]).values())
            figures = score(self._generator, self._held_out, size, cache)
            give_back_memory()
            return dataclasses.replace(build_report(self._program, compares_outputs=False), language=figures)

    def save(self, folder: PathLike, **options: Any) -> None:  # type: ignore[override]
        """Write `model.pte` and `tokenizer.json` into this folder, both or neither. The options are `to_pte`'s."""
        check_folder(folder)
        files = self._files(Path(folder, PROGRAM_FILE), options)
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FileFormatError(f"Cannot make the folder {folder}: {error.strerror}.") from error
        write_together({**files, Path(folder, TOKENIZER_FILE): self._tokenizer_json.encode()})


def check_folder(folder: PathLike) -> None:
    existing = next(each for each in (Path(folder), *Path(folder).absolute().parents) if each.exists())
    if not existing.is_dir():
        raise FileFormatError(f"Cannot write into {folder}, since {existing} is a file. Name a folder.")
