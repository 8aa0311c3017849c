"""The scripts and the report of a program that takes pictures, on the answers in held-out chats."""

import dataclasses
import functools
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from xnnquant.deploy.program import Program
from xnnquant.deploy.report.language import PictureReport
from xnnquant.deploy.report.report import Report
from xnnquant.hub.folder import TOKENIZER_FILE
from xnnquant.hub.runner_check import notes_on_the_check, verify_in_the_runner
from xnnquant.hub.scoring import Scores, Script
from xnnquant.hub.task import Contract, Files
from xnnquant.hub.text.reporting import language_report, last_chunk, stored_log_probabilities
from xnnquant.hub.vision.chats import Chat
from xnnquant.hub.vision.encoder import ENCODER
from xnnquant.hub.vision.methods import DECODER, TABLE
from xnnquant.hub.vision.prompts import PictureLayout
from xnnquant.hub.vision.runner import PictureGenerator, PictureStepper
from xnnquant.runtime.targets import Call


def contract(layout: PictureLayout) -> Contract:
    return Contract(PictureGenerator.of_files, _check, functools.partial(_describe, layout))


def script_of(chat: Chat, logits: Tensor, layout: PictureLayout, chunk: int, *, is_made_up: bool) -> Script:
    """Only the tokens that the model wrote count. It was never trained to predict a picture's."""
    tokens = chat.tokens.tolist()
    steps, labels = [], []
    position = 0
    for place in chat.is_answer.nonzero()[:, 0].tolist():
        steps.append((layout.parts(tokens[position : place + 1], [chat.picture], chunk), position))
        position = place + 1
        labels.append(tokens[position])
    return Script(steps, stored_log_probabilities(logits[chat.is_answer]), labels, chat, is_made_up)


def _check(generator: PictureGenerator, program: Program, files: Files, _scripts: Sequence[Script]) -> None:
    (picture,) = program.methods[ENCODER].source.example
    verify_in_the_runner(generator.program, files[TOKENIZER_FILE].decode(), generator, picture)


def _describe(
    layout: PictureLayout, program: Program, _files: Files, scripts: Sequence[Script], scores: Scores
) -> Report:
    tokens = scripts[0].sample.tokens
    report = language_report(program, PictureStepper, tokens[tokens != layout.token], scores, _largest_calls(program))
    report.notes.extend(notes_on_the_check(PictureGenerator.RUNNER))
    pictures = PictureReport(
        count=len(scripts),
        are_drawn=scripts[0].is_made_up,
        same_first_token=scores.same_first_steps,
        tokens=layout.count,
        seconds_to_first_token=statistics.median(script[0] for script in scores.seconds),
    )
    language = report.language and dataclasses.replace(report.language, pictures=pictures)
    return dataclasses.replace(report, language=language)


def _largest_calls(program: Program) -> list[Call]:
    tokens, position = last_chunk(program)
    row = program.methods[DECODER].source.example[0][:, :1]
    return [
        Call(ENCODER, program.methods[ENCODER].source.example),
        Call(TABLE, [tokens[None]]),
        Call(DECODER, [row.repeat(1, len(tokens), 1), torch.tensor([position])]),
    ]
