"""A language model's text in four parts, so that no figure comes from text that shaped the program."""

from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from xnnquant.hub.samples import Counts, Split, shuffled, split_samples
from xnnquant.hub.text import preparation
from xnnquant.hub.text import windows as text
from xnnquant.hub.text.preparation import CHOOSING, JUDGING, REPORTED
from xnnquant.hub.text.text_files import Document


def text_parts(
    model: Any, tokenizer: Any, documents: list[Document] | None, length: int, device: torch.device
) -> Split:
    """Windows of the user's documents, or else of what the model writes. Each part spans the whole text.

    Rounding that is fitted to a few windows does worse on other text than plain rounding, and a few more windows of
    the same text do not show that. So where the documents are short, the model writes what the build still lacks.
    """

    def write(count: int, reported_count: int) -> tuple[list[Tensor], list[Tensor]]:
        written = text.write_windows(
            model, tokenizer, count=count, length=length, held_out=reported_count, device=device
        )
        return shuffled(written[:count]), written[count:]

    wanted = Counts(preparation.window_count(model), JUDGING, CHOOSING, REPORTED)
    own = []
    if documents is not None:
        windows = text.cut_into_windows(documents, tokenizer, model, count=sum(wanted), length=length)
        distinct = {tuple(window.tolist()): window for window in windows}
        own = shuffled(list(distinct.values()))
    split = split_samples(own, write, wanted, held_out_share=Fraction(REPORTED, sum(wanted)))
    is_mixed = 0 < len(own) < sum(wanted)  # some steps take only the first few, which must stand for all
    return split._replace(fitted=shuffled(split.fitted)) if is_mixed else split
