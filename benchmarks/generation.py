"""Whisper and T5 as programs of two methods: their size, their errors and their speed, beside the same in float.

    python -m benchmarks.generation DATA [--models whisper t5] [--work FOLDER]

Programs and scores already in the work folder are reused. Latency is measured anew on each run.
"""

import argparse
import functools
import json
import re
import tempfile
import wave
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from executorch.runtime import Runtime
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig
from tabulate import tabulate
from torch import Tensor, nn

import xnnquant
from benchmarks import measure
from benchmarks.workloads import labelled_sentences
from examples import transcription, translation
from xnnquant.backend.operators import load_kernels
from xnnquant.backend.runtime import phone_settings
from xnnquant.errors import quietly

CALIBRATION_SAMPLES, SCORED_SAMPLES, TIMED_SAMPLES = 16, 50, 2
# Whisper gets two words in five of espeak-ng's wrong, and then chance decides a comparison.
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@dataclass(frozen=True)
class Task:
    model: nn.Module
    loop: Callable[..., list[int]]  # takes a sample, and the two methods
    sample_of: Callable[[str], Tensor]
    text_of: Callable[[list[int]], str]
    knows_the_answer: bool  # the sentence itself; otherwise the float model's text stands for it


def whisper() -> Task:
    model, processor = transcription.load("openai/whisper-tiny")
    voice = PiperVoice.load(*(hf_hub_download(VOICE[0], VOICE[1] + suffix) for suffix in ("", ".json")))

    def clip(sentence: str) -> Tensor:
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            with wave.open(file.name, "wb") as sound:
                voice.synthesize_wav(sentence, sound, SynthesisConfig(noise_scale=0, noise_w_scale=0))
            return transcription.features_of(Path(file.name), processor)

    return Task(model, model.transcribe, clip, functools.partial(processor.decode, skip_special_tokens=True), True)


def t5() -> Task:
    model, tokenizer = translation.load("google-t5/t5-small")
    tokens = functools.partial(translation.tokens_of, tokenizer=tokenizer)
    return Task(model, model.translate, tokens, functools.partial(tokenizer.decode, skip_special_tokens=True), False)


TASKS = {"whisper": whisper, "t5": t5}


def sentences_of(path: Path) -> list[str]:
    """The file has spaces before punctuation and within contractions."""
    return [re.sub(r" (n't|'\w+|[,.!?])", r"\1", text) for text, _ in labelled_sentences(path)]


def word_error_rate(texts: Sequence[str], answers: Sequence[str]) -> float:
    errors = total = 0
    for text, answer in zip(texts, answers, strict=True):
        got, wanted = (re.findall(r"\w+", each.lower().replace("'", "")) for each in (text, answer))
        distances = list(range(len(got) + 1))
        for row, word in enumerate(wanted, 1):
            before, distances = distances, [row]
            for column, other in enumerate(got):
                distances.append(min(before[column] + (word != other), before[column + 1] + 1, distances[-1] + 1))
        errors, total = errors + distances[-1], total + len(wanted)
    return 100 * errors / total


def on_runtime(task: Task, path: Path) -> Callable[[Tensor], list[int]]:
    load_kernels()
    program = Runtime.get().load_program(path, **phone_settings())
    encode, decode = program.load_method("encode"), program.load_method("decode")
    methods = lambda x: encode.execute([x]), lambda token, at, encoded: decode.execute([token, at, *encoded])[0]
    return lambda sample, _=program: task.loop(sample, *methods)


def build(task: Task, sentences: list[str], variant: str, path: Path) -> None:
    """The float program has the same rewrites, so that the ratio shows what quantization alone gains."""
    is_float = variant == "float"
    samples = [task.sample_of(sentence) for sentence in sentences[: 1 if is_float else CALIBRATION_SAMPLES]]
    with quietly():
        quantizer = xnnquant.XNNPACKQuantizer() if is_float else None
        parts = xnnquant.quantize_submodules(task.model, ["encode", "decode"], samples, quantizer=quantizer)
        parts.save(path, backend_config=transcription.BACKEND_CONFIG)


def rows_of(name: str, data: Path, work: Path, seconds: float) -> list[list[str]]:
    task, texts, jobs = TASKS[name](), {}, {}
    seen, unseen = (sentences_of(data / f"sst2-{part}.tsv") for part in ("calibration", "dev"))
    samples = [task.sample_of(sentence) for sentence in unseen[:SCORED_SAMPLES]]
    paths = {variant: work / f"{name}.{variant}.pte" for variant in ("float", "xnnquant")}
    for variant, path in paths.items():
        if not path.exists():
            build(task, seen, variant, path)
        run, record = on_runtime(task, path), path.with_suffix(".json")
        if not record.exists():
            record.write_text(json.dumps([task.text_of(run(sample)) for sample in samples]))
        texts[variant] = json.loads(record.read_text())
        jobs[variant] = functools.partial(lambda run: [run(sample) for sample in samples[:TIMED_SAMPLES]], run)
    times = measure.interleaved_medians(jobs, seconds) if seconds else dict.fromkeys(jobs, torch.nan)
    answers = unseen[:SCORED_SAMPLES] if task.knows_the_answer else texts["float"]
    parameters = sum(parameter.nbytes for parameter in task.model.parameters())
    return [
        [
            *(name, variant, f"{path.stat().st_size / 1e6:.1f}", f"{path.stat().st_size / parameters:.3f}"),
            f"{word_error_rate(texts[variant], answers):.1f}%",
            f"{sum(map(str.__eq__, texts[variant], texts['float']))} of {len(samples)}",
            *(f"{times[variant] / TIMED_SAMPLES:.0f}", f"{times['float'] / times[variant]:.2f}"),
        ]
        for variant, path in paths.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of text; see docs/benchmark.md")
    parser.add_argument("--models", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--work", type=Path, default=Path("build/generation"))
    parser.add_argument("--seconds", type=float, default=10, help="how long to time each model; 0 for not at all")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    measure.use_threads(1)
    rows = [
        row for name in arguments.models for row in rows_of(name, arguments.data, arguments.work, arguments.seconds)
    ]
    headers = "Model", "Program", "MB", "Of float", "Word errors", "Same text as float", "ms, 1 thread", "Speed"
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
