"""A language model from xnnquant, beside ExecuTorch's own exporter and llama.cpp: size, KL, speed and time to build.

    python -m benchmarks.language DATA [--model NAME] [--sizes 86MB 105MB] [--llama-cpp FOLDER] [--plot FILE]

Programs and scores already in the work folder are reused. Speeds are measured anew on each run.
"""

import argparse
import difflib
import functools
import inspect
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from tabulate import tabulate
from torch import Tensor

from benchmarks import instructions, measure
from benchmarks.llama_cpp import CHUNK, CHUNKS, FORMATS, LlamaCpp
from xnnquant.graph.closeness import divergences
from xnnquant.hub.text.generation import Stepper
from xnnquant.hub.text.graphs import inputs_at
from xnnquant.runtime.targets import Call

MODEL, CONTEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024
WINDOWS, WINDOW = 6, 256
CALLS = {"Prefill of 128": (128, 0), "Decoding at 140": (1, 140), "Decoding at 900": (1, 900)}  # tokens, position
PEER, OURS, LLAMA_CPP = "ExecuTorch's exporter", "xnnquant", "llama.cpp"
AS_LLAMA_CPP = "WikiText-2 as llama.cpp scores it"
IQ4_XS_SIZE = "90.9MB"
MATCHES = (OURS, PEER), (f"{OURS} --max-size {IQ4_XS_SIZE}", f"{LLAMA_CPP} IQ4_XS")
RUNS = 5

Runs = dict[str, dict[str, list[float]]]  # tokens a second, by call and by program


def texts(data: Path, tokenizer: transformers.PreTrainedTokenizerBase) -> dict[str, tuple[Tensor, int]]:
    """Windows of tokens, and how many of each come before those that are scored."""
    sources = {"WikiText-2": wikitext(data), "Python": inspect.getsource(argparse) + inspect.getsource(difflib)}
    found = {}
    for name, text in sources.items():
        tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
        windows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)
        found[name] = windows[1 :: len(windows) // WINDOWS][:WINDOWS], 0
        if name == "WikiText-2":
            found[AS_LLAMA_CPP] = tokens[: CHUNK * CHUNKS].view(-1, CHUNK)[:, :-1], CHUNK // 2
    return found


def wikitext(data: Path) -> str:
    return (data / "wikitext2-valid.txt").read_text(encoding="utf-8")[:200_000]


def build(name: str, model: str, folder: Path) -> dict[str, float]:
    """Each in a process of its own, from the model's name to the file."""
    if name == PEER:
        command = ["benchmarks.language_peer", model, folder / "model.pte", str(CONTEXT)]
    else:
        command = ["xnnquant", "llm", model, "-o", folder, "--context", str(CONTEXT), *name.split()[1:]]
    folder.mkdir(exist_ok=True)
    start, process = time.perf_counter(), subprocess.Popen([sys.executable, "-m", *command], stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"The build of {name} failed.")
    return {
        "Build, s": time.perf_counter() - start,
        "Build, processor s": used.ru_utime + used.ru_stime,
        "Build, peak GB": used.ru_maxrss * 1024 / 1e9,
    }


@torch.no_grad()
def divergence(stepper: Stepper, model: transformers.PreTrainedModel, windows: Tensor, skipped: int) -> float:
    total = 0.0
    for tokens in windows:
        exact = model(tokens[None], use_cache=False).logits[0, skipped:]
        if skipped:
            stepper.logits(tokens[:skipped], 0)
        got = torch.stack([stepper.logits(tokens[at : at + 1], at) for at in range(skipped, len(tokens))])
        total += float(divergences(exact, got).mean())
    return total / len(windows)


def scores(name: str, model: str, program: bytes, data: Path) -> dict[str, float]:
    loaded, stepper = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), Stepper(program)
    scored = texts(data, transformers.AutoTokenizer.from_pretrained(model))
    found = {f"KL, {text}": divergence(stepper, loaded, *each) for text, each in scored.items()}
    if name in (PEER, OURS):
        for label, (count, position) in CALLS.items():
            call = Call("forward", inputs_at(torch.ones(count, dtype=torch.int64), position))
            millions = instructions.of_one_call(program, call, with_llama=name == PEER)
            found[f"{label}, Arm, M instructions a token"] = millions / count
    return found


def kept(path: Path, compute: Callable[[], dict[str, float]]) -> dict[str, float]:
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def speeds(programs: dict[str, bytes], threads: int, seconds: float) -> dict[str, dict[str, float]]:
    """Tokens per second for each of `CALLS`, on a cache that is full."""
    measure.use_threads(threads)
    steppers = {name: Stepper(program) for name, program in programs.items()}
    tokens, found = torch.arange(CONTEXT - 1), {}
    for stepper in steppers.values():
        stepper.logits(tokens, 0)
    for label, (count, position) in CALLS.items():
        repeats = 1 if count > 1 else 8  # in a row, as in a reply, so that each program has the processor's caches

        def job(stepper: Stepper, count: int = count, position: int = position, repeats: int = repeats) -> None:
            for step in range(repeats):
                stepper.logits(tokens[:count], position + step)

        times = measure.interleaved_medians({n: functools.partial(job, each) for n, each in steppers.items()}, seconds)
        found[label] = {name: 1e3 * count * repeats / time for name, time in times.items()}
    return found


def timed_runs(programs: dict[str, bytes], rival: LlamaCpp | None, threads: int, seconds: float) -> Runs:
    """Each run loads the programs anew, since where their memory lies moves a speed by some percent."""
    runs: Runs = {label: defaultdict(list) for label in CALLS}
    for _ in range(RUNS if threads == 1 else 1):
        for label, found in speeds(programs, threads, seconds).items():
            for name in FORMATS if rival else ():
                found[f"{LLAMA_CPP} {name}"] = rival.speed(name, *CALLS[label], threads)
            for name, speed in found.items():
                runs[label][name].append(speed)
    return runs


def ratio_table(runs: Runs) -> str:
    """The lowest and the highest ratio of a run."""
    rows = []
    for ours, theirs in MATCHES:
        if all(ours in each and theirs in each for each in runs.values()):
            ratios = [torch.tensor(each[ours]) / torch.tensor(each[theirs]) for each in runs.values()]
            rows.append([f"{ours} against {theirs}", *(f"{each.min():.2f} to {each.max():.2f}" for each in ratios)])
    return tabulate(rows, ("One thread", *runs), "github")


def plot(records: dict[str, dict], title: str, path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6, 3.4), layout="constrained")
    for tool, style in ((OURS, "o-"), (LLAMA_CPP, "s"), (PEER, "^")):
        points = sorted((r["MB"], r[f"KL, {AS_LLAMA_CPP}"], n) for n, r in records.items() if n.startswith(tool))
        if points:
            axes.plot(*list(zip(*points, strict=True))[:2], style, label=tool)
        for *place, name in points if tool == LLAMA_CPP else ():
            axes.annotate(name.split()[-1], place, xytext=(5, 3), textcoords="offset points")
    axes.set(xlabel="Size, MB", ylabel="KL against float", yscale="log", title=title)
    axes.legend(frameon=False)
    pyplot.rcParams["svg.fonttype"] = "none"
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of text; see docs/benchmark.md")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--sizes", nargs="*", default=[IQ4_XS_SIZE], help="further programs")
    parser.add_argument("--no-exporter", action="store_true", help="leave ExecuTorch's exporter out")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="see benchmarks/llama_cpp.py")
    parser.add_argument("--plot", type=Path, help="where to draw KL against size")
    parser.add_argument("--work", type=Path, default=Path("build/language"))
    parser.add_argument("--seconds", type=float, default=5, help="how long to time each call; 0 for not at all")
    arguments = parser.parse_args()
    model, work = arguments.model, arguments.work.absolute() / Path(arguments.model).name
    work.mkdir(parents=True, exist_ok=True)
    names = [*[PEER] * (not arguments.no_exporter), OURS, *(f"{OURS} --max-size {size}" for size in arguments.sizes)]
    folders = {name: work / ("peer" if name == PEER else name.split()[-1]) for name in names}
    # All come first, since a process starts with the peak of memory of the one that starts it.
    built = {n: kept(f / "build.json", functools.partial(build, n, model, f)) for n, f in folders.items()}
    programs, records = {name: (folder / "model.pte").read_bytes() for name, folder in folders.items()}, {}
    for name, program in programs.items():
        scored = kept(folders[name] / "scores.json", functools.partial(scores, name, model, program, arguments.data))
        records[name] = {"MB": len(program) / 1e6, **scored, **built[name]}
    rival = arguments.llama_cpp and LlamaCpp(
        arguments.llama_cpp.absolute(), model, wikitext(arguments.data), work / "gguf"
    )
    for name, (size, kl) in rival.sizes_and_kl().items() if rival else ():
        records[f"{LLAMA_CPP} {name}"] = {"MB": size / 1e6, f"KL, {AS_LLAMA_CPP}": kl}
    for threads in (1, 2) if arguments.seconds else ():
        runs = timed_runs(programs, rival, threads, arguments.seconds)
        for label, found in runs.items():
            for name, own in found.items():
                records[name][f"{label}, {threads} thread{'s' * (threads > 1)}, tokens/s"] = statistics.median(own)
        if threads == 1:
            print(ratio_table(runs), end="\n\n")
    rows = [[key, *(f"{each[key]:.4g}" if key in each else "" for each in records.values())] for key in records[OURS]]
    print(tabulate(rows, ("", *records), "github", disable_numparse=True))
    if arguments.plot:
        plot(records, Path(model).name, arguments.plot)


if __name__ == "__main__":
    main()
