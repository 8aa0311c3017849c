"""A language model's scripts and its report, against the model as it was loaded."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xnnquant.capture.exporting import FORWARD
from xnnquant.deploy.program import Program
from xnnquant.deploy.report.language import LanguageReport
from xnnquant.deploy.report.report import Report, build_report
from xnnquant.graph import scratch
from xnnquant.graph.attributes import state_of
from xnnquant.hub.folder import TOKENIZER_FILE
from xnnquant.hub.memory import give_back_memory
from xnnquant.hub.runner_check import notes_on_the_check, verify_in_the_runner
from xnnquant.hub.scoring import Scores, Script
from xnnquant.hub.task import Contract, Files
from xnnquant.hub.text.cached import own_logits
from xnnquant.hub.text.generation import Generator, Stepper
from xnnquant.hub.text.graphs import inputs_at
from xnnquant.hub.text.notes import Experts, on_experts
from xnnquant.runtime.targets import HOST, Call

_PREFILLED, _PREFILLS = 128, 3


def contract(experts: Experts | None) -> Contract:
    return Contract(Generator.of_files, _check, functools.partial(_describe, experts))


def script_of(model: Any, window: Tensor) -> Script:
    """The program gives one token's logits for each call, so each token is a step."""
    tokens = window.tolist()
    steps = [([[token]], position) for position, token in enumerate(tokens[:-1])]
    logits = own_logits(model, window[None])[0, :-1]
    return Script(steps, stored_log_probabilities(logits), tokens[1:], window)


def stored_log_probabilities(logits: Tensor) -> Tensor:
    return scratch.stored(logits.log_softmax(-1).half())  # 16 bits keep KL to 1e-5


def _check(generator: Generator, _program: Program, files: Files, _scripts: Sequence[Script]) -> None:
    verify_in_the_runner(generator.program, files[TOKENIZER_FILE].decode(), generator)


def _describe(
    experts: Experts | None, program: Program, _files: Files, scripts: Sequence[Script], scores: Scores
) -> Report:
    tokens, position = last_chunk(program)
    largest = [Call(FORWARD, inputs_at(tokens, position))]
    report = language_report(program, Stepper, scripts[0].sample, scores, largest)
    report.notes.extend(notes_on_the_check(Generator.RUNNER))
    if experts:
        report.notes.append(on_experts(experts, program.build()))
    return report


def last_chunk(program: Program) -> tuple[Tensor, int]:
    """The tokens and the position of the call that takes the most memory."""
    chunk = program.constants["get_max_seq_len"]
    return torch.zeros(chunk, dtype=torch.int64), program.constants["get_max_context_len"] - chunk


def language_report(
    program: Program, stepper: type[Stepper], text: Tensor, scores: Scores, largest: Sequence[Call]
) -> Report:
    """It times a prefill of the text, and measures the memory of the `largest` calls."""
    lowered = program.build().program
    prefill_speed = _prefill_speed(stepper(lowered), text)
    give_back_memory()
    expected_seconds = len(largest) * program.constants["get_max_seq_len"] / prefill_speed
    step_seconds = [step for script in scores.seconds for step in script]
    figures = LanguageReport(
        kl=scores.kl,
        agreement=scores.agreement,
        perplexity=scores.perplexity,
        float_perplexity=scores.float_perplexity,
        tokens=len(step_seconds),
        bytes=len(lowered),
        cache_bytes=sum(each.nbytes for graph in program.graphs.values() for each in state_of(graph).values()),
        context=program.constants["get_max_context_len"],
        prefill_speed=prefill_speed,
        decoding_speed=1 / statistics.median(step_seconds),
        peak_bytes=HOST.peak_bytes(lowered, largest, expected_seconds),
    )
    return dataclasses.replace(build_report(program, compares_outputs=False), language=figures)


def _prefill_speed(stepper: Stepper, text: Tensor) -> float:
    prompt = text.repeat(_PREFILLED)[: min(_PREFILLED, stepper.context)]
    stepper.logits(prompt[:1], 0)  # it loads the methods
    seconds = []
    for _ in range(_PREFILLS):
        start = time.perf_counter()
        stepper.logits(prompt, 0)
        seconds.append(time.perf_counter() - start)
    return len(prompt) / statistics.median(seconds)
