"""T5 as a program of two methods: its size, its errors and its speed, beside the same in float.

    python -m benchmarks.generation DATA [--work FOLDER]

Programs and scores already in the work folder are reused. Latency is measured anew on each run.
"""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path

import torch
from executorch.runtime import Runtime
from tabulate import tabulate
from torch import Tensor, nn

import xnnquant
from benchmarks import measure
from benchmarks.measure import word_error_rate
from benchmarks.workloads import sentences_of
from examples import translation
from xnnquant.errors import quietly
from xnnquant.runtime.loading import phone_settings
from xnnquant.runtime.operators import load_kernels

CALIBRATION_SAMPLES, SCORED_SAMPLES, TIMED_SAMPLES = 16, 50, 2


def on_runtime(model: nn.Module, path: Path) -> Callable[[Tensor], list[int]]:
    load_kernels()
    program = Runtime.get().load_program(path, **phone_settings())
    encode, decode = program.load_method("encode"), program.load_method("decode")
    methods = lambda x: encode.execute([x]), lambda token, at, encoded: decode.execute([token, at, *encoded])[0]
    return lambda sample, _=program: model.translate(sample, *methods)


def build(model: nn.Module, samples: list[Tensor], variant: str, path: Path) -> None:
    """The float program has the same rewrites, so that the ratio shows what quantization alone gains."""
    quantizer, samples = (xnnquant.XNNPACKQuantizer(), samples[:1]) if variant == "float" else (None, samples)
    with quietly():
        parts = xnnquant.quantize_submodules(model, ["encode", "decode"], samples, quantizer=quantizer)
        parts.save(path, backend_config=translation.BACKEND_CONFIG)


def rows_of(data: Path, work: Path, seconds: float) -> list[list[str]]:
    (model, tokenizer), texts, jobs = translation.load("google-t5/t5-small"), {}, {}
    seen, samples = (
        [translation.tokens_of(sentence, tokenizer) for sentence in sentences_of(data / f"sst2-{part}.tsv")[:count]]
        for part, count in (("calibration", CALIBRATION_SAMPLES), ("dev", SCORED_SAMPLES))
    )
    paths = {variant: work / f"t5.{variant}.pte" for variant in ("float", "xnnquant")}
    for variant, path in paths.items():
        if not path.exists():
            build(model, seen, variant, path)
        run, record = on_runtime(model, path), path.with_suffix(".json")
        if not record.exists():
            record.write_text(json.dumps([tokenizer.decode(run(each), skip_special_tokens=True) for each in samples]))
        texts[variant] = json.loads(record.read_text())
        jobs[variant] = functools.partial(lambda run: [run(sample) for sample in samples[:TIMED_SAMPLES]], run)
    times = measure.interleaved_medians(jobs, seconds) if seconds else dict.fromkeys(jobs, torch.nan)
    parameters = sum(parameter.nbytes for parameter in model.parameters())
    return [
        [
            *("t5", variant, f"{path.stat().st_size / 1e6:.1f}", f"{path.stat().st_size / parameters:.3f}"),
            f"{word_error_rate(texts[variant], texts['float']):.1f}%",
            f"{sum(map(str.__eq__, texts[variant], texts['float']))} of {len(samples)}",
            *(f"{times[variant] / TIMED_SAMPLES:.0f}", f"{times['float'] / times[variant]:.2f}"),
        ]
        for variant, path in paths.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of text; see docs/benchmark.md")
    parser.add_argument("--work", type=Path, default=Path("build/generation"))
    parser.add_argument("--seconds", type=float, default=10, help="how long to time each model; 0 for not at all")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    measure.use_threads(1)
    rows = rows_of(arguments.data, arguments.work, arguments.seconds)
    headers = "Model", "Program", "MB", "Of float", "Word errors", "Same text as float", "ms, 1 thread", "Speed"
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
