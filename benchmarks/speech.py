"""Whisper from `xnnquant speech`: its size, word errors, time and memory, beside the same in float, and whisper.cpp.

    python -m benchmarks.speech DATA [--model openai/whisper-tiny] [--whisper-cpp FOLDER] [--arm] [--work FOLDER]

Clips, programs and texts already in the work folder are reused. Time and memory are measured anew on each run.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from tabulate import tabulate

import xnnquant
from benchmarks import instructions, measure
from benchmarks.measure import word_error_rate
from benchmarks.voice import samples_of, spoken
from benchmarks.workloads import sentences_of
from xnnquant.config.recovery import PLAIN_ROUNDING
from xnnquant.errors import quietly
from xnnquant.hub.speech.clips import features_of
from xnnquant.hub.speech.reporting import word_errors
from xnnquant.hub.speech.runner import Transcriber
from xnnquant.hub.speech.whisper import DECODER, ENCODER
from xnnquant.runtime.targets import HOST, Call

CALIBRATION_CLIPS = 16
TIMED_CLIPS = 4
VARIANTS = "float", "xnnquant", "for x86", "with recordings"
OPTIONS = {
    "float": {"quantizer": xnnquant.XNNPACKQuantizer(), "recovery": PLAIN_ROUNDING},
    "for x86": {"target": "x86"},
}


def kept(path: Path, make: Callable[[], object]) -> list:
    if not path.exists():
        path.write_text(json.dumps(make()))
    return json.loads(path.read_text())


def from_generate(name: str, clips: list[Path]) -> tuple[int, list[str]]:
    """The float model's bytes, and what transformers makes of the clips."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    processor = transformers.WhisperProcessor.from_pretrained(name)
    tokens = (model.generate(features_of(processor.feature_extractor, samples_of(c)), language="en") for c in clips)
    texts = [processor.decode(each[0], skip_special_tokens=True).strip() for each in tokens]
    return sum(each.nbytes for each in model.parameters()), texts


class Ours:
    def __init__(self, name: str, variant: str, folder: Path, recordings: Callable[[], list[Path]]) -> None:
        """The float program has the same rewrites, so that the ratio shows what quantization alone gains."""
        self.file = folder / "model.pte"
        if not self.file.exists():
            options = OPTIONS.get(variant, {})
            calibration = recordings() if variant == "with recordings" else None
            with quietly():
                result = xnnquant.quantize_speech_model(name, language="en", calibration=calibration, **options)
                result.save(folder)
                if variant not in OPTIONS:
                    (folder / instructions.WITHOUT_FLOAT16).write_bytes(instructions.without_float16(result))
        self.transcriber = Transcriber.of_folder(folder)

    def texts(self, clips: list[Path]) -> list[str]:
        return [self.transcriber.transcribe(clip) for clip in clips]

    def milliseconds(self, clips: list[Path]) -> float:
        start = time.process_time()
        self.texts(clips)
        return 1000 * (time.process_time() - start) / len(clips)

    def calls(self, clip: Path) -> tuple[Call, Call]:
        features, heard = self.transcriber.features(samples := samples_of(clip)), self.transcriber.encode(samples)
        return Call(ENCODER, [features]), Call(DECODER, [torch.tensor([[0]]), heard, torch.tensor([16])])

    def counts(self, name: str, clip: Path) -> Iterator[list[str]]:
        """On Arm, a row for the program and one for the same without float16."""
        files = {name: self.file, f"{name} without float16": self.file.with_name(instructions.WITHOUT_FLOAT16)}
        for label, file in files.items():
            if file.exists():
                millions = [instructions.of_one_call(file.read_bytes(), call) for call in self.calls(clip)]
                yield [label, *(f"{each:.1f}" for each in millions)]

    def peak_bytes(self, clip: Path) -> int | None:
        encode, decode = self.calls(clip)
        return HOST.peak_bytes(self.transcriber.program, [decode, encode, decode], 10)


class WhisperCpp:
    """Greedy, in English, without timestamps and on one thread, as ours is."""

    def __init__(self, tools: Path, name: str, kind: str, work: Path) -> None:
        self.file, self.tools = work / f"ggml-{kind}.bin", tools / "build/bin"
        if not (converted := work / "ggml-model.bin").exists():
            (assets := work / "whisper/assets").mkdir(parents=True, exist_ok=True)
            bands = transformers.WhisperFeatureExtractor.from_pretrained(name).mel_filters.T
            np.savez(assets / "mel_filters.npz", **{f"mel_{len(bands)}": bands.astype(np.float32)})
            model = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
            script = [sys.executable, tools / "models/convert-h5-to-ggml.py", model, work, work]
            subprocess.run(script, check=True, capture_output=True)
        if not self.file.exists():
            subprocess.run(
                [self.tools / "whisper-quantize", converted, self.file, kind], check=True, capture_output=True
            )

    def _command(self, clips: list[Path]) -> list:
        options = ["-m", self.file, "-t", "1", "-l", "en", "-bs", "1", "-bo", "1", "-nf", "-nt"]
        return [self.tools / "whisper-cli", *options, *clips]

    def _run(self, clips: list[Path]) -> subprocess.CompletedProcess:
        done = subprocess.run(self._command(clips), check=True, capture_output=True, text=True)
        if not re.search(r"(AVX2|NEON) = 1", done.stderr):
            raise SystemExit("This whisper.cpp uses no vector instructions. Build it with -DGGML_NATIVE=ON.")
        return done

    def texts(self, clips: list[Path]) -> list[str]:
        return [self._run([clip]).stdout.strip() for clip in clips]

    def milliseconds(self, clips: list[Path]) -> float:
        """Its processor time, less the share that it says loading took."""
        start, log, end = os.times(), self._run(clips).stderr, os.times()
        taken = end.children_user + end.children_system - start.children_user - start.children_system
        total, loading = (float(re.search(rf"{part} time = *([\d.]+)", log)[1]) for part in ("total", "load"))
        return 1000 * taken * (1 - loading / total) / len(clips)

    def peak_bytes(self, clip: Path) -> int:
        """Of its whole process, where Linux tells."""
        peak, process = 0, subprocess.Popen(self._command([clip]), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(OSError, TypeError):  # it may have ended
                peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
            time.sleep(0.01)
        return peak


def change(texts: list[str], answers: list[str], sentences: list[str]) -> str:
    """Of the word errors against those of transformers, in points, with its paired 95% interval."""
    triples = zip(texts, answers, sentences, strict=True)
    more = [word_errors([text], [true])[0] - word_errors([answer], [true])[0] for text, answer, true in triples]
    words = word_errors(sentences, sentences)[1]
    return f"{100 * sum(more) / words:+.2f} ± {196 * statistics.stdev(more) * len(more) ** 0.5 / words:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of text; see docs/benchmark.md")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a multilingual Whisper on Hugging Face")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS[:3])
    parser.add_argument("--clips", type=int, default=100, help="how many to score")
    parser.add_argument("--rounds", type=int, default=7, help="how often to time each program")
    parser.add_argument("--whisper-cpp", type=Path, metavar="FOLDER", help="its source, built into FOLDER/build")
    parser.add_argument("--arm", action="store_true", help="also count instructions on Arm, under qemu")
    parser.add_argument("--work", type=Path, default=Path("build/speech"))
    arguments = parser.parse_args()
    (work := arguments.work / Path(arguments.model).name).mkdir(parents=True, exist_ok=True)
    measure.use_threads(1)
    seen, sentences = (sentences_of(arguments.data / f"sst2-{part}.tsv") for part in ("calibration", "dev"))
    clips = spoken(sentences := sentences[: arguments.clips], arguments.work / "scored")
    size, answers = kept(work / f"generate.{len(clips)}.json", lambda: from_generate(arguments.model, clips))

    def recordings() -> list[Path]:
        return spoken(seen[:CALIBRATION_CLIPS], arguments.work / "calibration")

    programs = {each: Ours(arguments.model, each, work / each, recordings) for each in arguments.variants}
    for kind in ("q8_0", "q5_1") if arguments.whisper_cpp else ():
        programs[f"whisper.cpp {kind}"] = WhisperCpp(arguments.whisper_cpp, arguments.model, kind, work)
    texts = {name: kept(work / f"{name}.{len(clips)}.json", lambda p=p: p.texts(clips)) for name, p in programs.items()}
    rounds = [[each.milliseconds(clips[:TIMED_CLIPS]) for each in programs.values()] for _ in range(arguments.rounds)]
    rows = [["transformers", f"{size / 1e6:.1f}", "1.000", f"{word_error_rate(answers, sentences):.2f}%"]]
    for (name, program), times in zip(programs.items(), zip(*rounds, strict=True), strict=True):
        errors = [f"{word_error_rate(texts[name], wanted):.2f}%" for wanted in (sentences, answers)]
        errors.insert(1, change(texts[name], answers, sentences))
        own, peak = program.file.stat().st_size, program.peak_bytes(clips[0])
        costs = f"{statistics.median(times):.0f}", f"{peak / 1e6:.0f}" if peak else ""
        rows.append([name, f"{own / 1e6:.1f}", f"{own / size:.3f}", *errors, *costs])
    headers = "Program", "MB", "Of float", "Word errors", "Change", "Against transformers", "ms a clip", "Memory, MB"
    print(tabulate(rows, headers, "github", disable_numparse=True), flush=True)
    if arguments.arm:
        rows = [row for name in arguments.variants for row in programs[name].counts(name, clips[0])]
        print(tabulate(rows, ("Program", "Encoder, M instructions", "A token"), "github", disable_numparse=True))


if __name__ == "__main__":
    main()
