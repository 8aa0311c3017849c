"""What `quantize_language_model` returns."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from xnnquant import progress
from xnnquant.api.results import Deployable
from xnnquant.backend.lowering import Lowered
from xnnquant.capture.exporting import FORWARD
from xnnquant.errors import FileFormatError, ProgramError
from xnnquant.files import PathLike, write_together
from xnnquant.graph.attributes import state_of
from xnnquant.graph.tracing import takes_turns
from xnnquant.program.program import Program
from xnnquant.report.language import LanguageReport
from xnnquant.report.report import Report, build_report
from xnnquant.tasks.generation import PROGRAM_FILE, TOKENIZER_FILE, Generator
from xnnquant.tasks.memory import give_back_memory
from xnnquant.tasks.scoring import ScoredText, score

_RUINED_KL = math.log(4)  # its perplexity on the model's own text is four times as high


class QuantizedLanguageModel(Deployable):
    """A language model as a program for ExecuTorch's `TextLLMRunner`. `quantize_language_model` makes one."""

    def __init__(self, program: Program, tokenizer_json: str, held_out: Sequence[ScoredText]) -> None:
        self._program, self._tokenizer_json = program, tokenizer_json
        self._held_out = held_out
        self._plain_figures: LanguageReport | None = None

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
        figures = self._figures(self._program.build())
        with progress.stage("Measuring"):
            return dataclasses.replace(build_report(self._program, compares_outputs=False), language=figures)

    def _figures(self, lowered: Lowered) -> LanguageReport:
        is_plain = lowered is self._program.plain
        if is_plain and self._plain_figures:
            return self._plain_figures
        with progress.stage("Scoring"):
            give_back_memory()
            cache = sum(each.nbytes for each in state_of(self._program.graphs[FORWARD]).values())
            generator = self._generator if is_plain else Generator(lowered.program, self._tokenizer_json)
            figures = score(generator, self._held_out, len(lowered.program), cache)
            give_back_memory()
        self._plain_figures = figures if is_plain else self._plain_figures
        return figures

    def _require_the_default_accuracy(self, lowered: Lowered) -> None:
        """The SQNR of logits says little, so this goes by KL. `Generator` loads no external constants."""
        if (kl := self._figures(self._program.build(verify=False) if lowered.data_files else lowered).kl) > _RUINED_KL:
            raise ProgramError(
                f"The program is too inaccurate: its KL against the model is {kl:.2f}. Give it a larger size, or int8 "
                "layers through a quantizer. Nothing was written. To accept it as it is, pass a low min_sqnr."
            )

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
