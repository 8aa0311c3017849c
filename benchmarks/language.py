"""A language model from xnnquant beside the same from ExecuTorch's own exporter: size, KL, speed and time to build.

    python -m benchmarks.language DATA [--sizes 95MB 105MB] [--plot docs/language.svg] [--work FOLDER]

Programs and scores already in the work folder are reused. Speeds are measured anew on each run.
"""

import argparse
import difflib
import functools
import inspect
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  (the peer's kernels)
from tabulate import tabulate
from torch import Tensor

from benchmarks import instructions, language_peer, measure
from xnnquant.backend.targets import Call
from xnnquant.tasks.generation import Generator
from xnnquant.tasks.graphs import inputs_at

MODEL, CONTEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024
WINDOWS, WINDOW = 6, 256
CALLS = {"Prefill of 128": (128, 0), "Decoding at 140": (1, 140), "Decoding at 900": (1, 900)}  # tokens, position
PEER, OURS = "ExecuTorch's exporter", "xnnquant"


def texts(data: Path, tokenizer: transformers.PreTrainedTokenizerBase) -> dict[str, Tensor]:
    sources = {
        "WikiText-2": (data / "wikitext2-valid.txt").read_text(encoding="utf-8")[:200_000],
        "Python": inspect.getsource(argparse) + inspect.getsource(difflib),
    }
    found = {}
    for name, text in sources.items():
        tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
        windows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)
        found[name] = windows[1 :: len(windows) // WINDOWS][:WINDOWS]
    return found


def build(name: str, folder: Path) -> dict[str, float]:
    """Each in a process of its own, from the model's name to the file."""
    start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    if name == PEER:
        folder.mkdir(exist_ok=True)
        language_peer.build(MODEL, folder / "model.pte", CONTEXT)
    else:
        command = ["llm", MODEL, "-o", folder, "--context", str(CONTEXT), *name.split()[1:]]
        subprocess.run([sys.executable, "-m", "xnnquant", *command], check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    processor = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return {"seconds": time.perf_counter() - start, "processor_seconds": processor}


@torch.no_grad()
def divergence(generator: Generator, model: transformers.PreTrainedModel, windows: Tensor) -> float:
    total = 0.0
    for tokens in windows:
        exact = model(tokens[None], use_cache=False).logits[0].log_softmax(-1)
        got = torch.stack([generator.logits(token[None], position) for position, token in enumerate(tokens)])
        total += float((exact.exp() * (exact - got.log_softmax(-1))).sum(-1).mean())
    return total / len(windows)


def speeds(
    programs: dict[str, bytes], tokenizer_json: str, threads: int, seconds: float
) -> dict[str, dict[str, float]]:
    """Tokens per second, on a cache that is full."""
    measure.use_threads(threads)
    generators = {name: Generator(program, tokenizer_json) for name, program in programs.items()}
    tokens, found = torch.arange(CONTEXT - 1), {}
    for generator in generators.values():
        generator.logits(tokens, 0)
    for label, (count, position) in CALLS.items():
        repeats = 1 if count > 1 else 8  # in a row, as in a reply, so that each program has the processor's caches

        def job(generator: Generator, count: int = count, position: int = position, repeats: int = repeats) -> None:
            for step in range(repeats):
                generator.logits(tokens[:count], position + step)

        jobs = {name: functools.partial(job, generator) for name, generator in generators.items()}
        times = measure.interleaved_medians(jobs, seconds)
        found[f"{label}, {threads} thread{'s' * (threads > 1)}"] = {
            n: 1e3 * count * repeats / t for n, t in times.items()
        }
    return found


def plot(records: dict[str, dict], path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6, 3.4), layout="constrained")
    ours = sorted((record for name, record in records.items() if name != PEER), key=lambda record: record["MB"])
    for text, style in (("WikiText-2", "o-"), ("Python", "s--")):
        key = f"KL, {text}"
        axes.plot(
            [each["MB"] for each in ours], [each[key] for each in ours], style, color="C0", label=f"{OURS}, {text}"
        )
        axes.plot(records[PEER]["MB"], records[PEER][key], style[0], color="C3", label=f"{PEER}, {text}")
    axes.set(xlabel="Size, MB", ylabel="KL against float", ylim=0, title=MODEL.partition("/")[2])
    axes.legend(frameon=False)
    pyplot.rcParams["svg.fonttype"] = "none"
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of text; see docs/benchmark.md")
    parser.add_argument("--sizes", nargs="*", default=["95MB", "105MB"], help="further programs, by --max-size")
    parser.add_argument("--plot", type=Path, help="where to draw KL against size")
    parser.add_argument("--work", type=Path, default=Path("build/language"))
    parser.add_argument("--seconds", type=float, default=5, help="how long to time each call; 0 for not at all")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer_json, programs, records = tokenizer.backend_tokenizer.to_str(), {}, {}
    measure.use_threads(1)
    for name in (PEER, OURS, *(f"{OURS} --max-size {size}" for size in arguments.sizes)):
        folder = arguments.work / ("peer" if name == PEER else name.split()[-1])
        if not (built := folder / "build.json").exists():
            built.write_text(json.dumps(build(name, folder)))
        programs[name] = (folder / "model.pte").read_bytes()
        if not (scores := folder / "scores.json").exists():
            generator = Generator(programs[name], tokenizer_json)
            found = {f"KL, {n}": divergence(generator, model, w) for n, w in texts(arguments.data, tokenizer).items()}
            if name in (PEER, OURS):
                call = Call("forward", inputs_at(torch.tensor([1]), CALLS["Decoding at 140"][1]))
                found["Arm, M instructions a token"] = instructions.of_one_call(
                    programs[name], call, with_llama=name == PEER
                )
            scores.write_text(json.dumps(found))
        times = json.loads(built.read_text())
        records[name] = {"MB": len(programs[name]) / 1e6, **json.loads(scores.read_text())}
        records[name] |= {"Build, s": times["seconds"], "Build, processor s": times["processor_seconds"]}
    for threads in (1, 2) if arguments.seconds else ():
        for label, by_program in speeds(programs, tokenizer_json, threads, arguments.seconds).items():
            for name, speed in by_program.items():
                records[name][f"{label}, tokens/s"] = speed
    rows = [
        [
            key,
            f"{peer:.4g}",
            *(f"{r[key]:.4g} ({r[key] / peer:.2f})" if key in r else "" for r in [*records.values()][1:]),
        ]
        for key, peer in records[PEER].items()
    ]
    print(tabulate(rows, ("", *records), "github", disable_numparse=True))
    if arguments.plot:
        plot(records, arguments.plot)


if __name__ == "__main__":
    main()
