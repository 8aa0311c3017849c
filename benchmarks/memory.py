"""Peak memory from a loaded model to its verified program, against the model's weights.

    python -m benchmarks.memory [NAME ...]

Each case runs in a process of its own. A peak is of its resident pages, with those that are mapped from files. The
second one adds the worker that runs the program. The weights are random, but for those of "1.7b", which takes long
and so runs only by name.
"""

import argparse
import math
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import xnnquant
from benchmarks.families.kit import fit_batch_norm
from xnnquant import get_symmetric_quantization_config as config
from xnnquant.runtime.targets import HOST

_LARGE_MODEL, _WATCH_SECONDS = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 0.02
Case = tuple[nn.Module, Callable[[], object]]


def linears(width: int, count: int, *, bits: int) -> Case:
    model = nn.Sequential(*(part for _ in range(count) for part in (nn.Linear(width, width), nn.GELU()))).eval()
    samples = [torch.randn(64, width) for _ in range(32)]
    four_bits = xnnquant.XNNPACKQuantizer().set_global(config(True, is_dynamic=True, weight_qmin=-8, weight_qmax=7))
    return model, lambda: xnnquant.quantize(
        model, samples[0], samples, quantizer=four_bits if bits == 4 else None
    ).to_pte()


def pictures(model: nn.Module, side: int) -> Case:
    """Here the activations outweigh the weights. The batch norms are fitted, or the signal would fade."""
    samples = [F.interpolate(torch.randn(1, 3, 64, 64), side, mode="bilinear") for _ in range(16)]
    fit_batch_norm(model, F.interpolate(torch.cat(samples[:4]), 128))
    return model, lambda: xnnquant.quantize(model, samples[0], samples).to_pte(min_sqnr=-math.inf)


def plain_convolutions() -> Case:
    blocks = [(nn.Conv2d(inputs, 64, 3, padding=1), nn.ReLU()) for inputs in (3, 64, 64, 64, 64, 64)]
    return pictures(nn.Sequential(*(part for block in blocks for part in block), nn.Conv2d(64, 3, 3, padding=1)), 304)


def segmentation() -> Case:
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    return pictures(lraspp_mobilenet_v3_large(weights_backbone=None), 1024)


def language_model() -> Case:
    """A folder with Llama in bfloat16, 2,048 wide and 16 blocks deep. It gets some 1,200 tokens, to save time."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    llama = transformers.LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **sizes)
    model, folder = (
        transformers.AutoModelForCausalLM.from_config(llama, dtype="bfloat16"),
        tempfile.TemporaryDirectory(),
    )
    model.save_pretrained(folder.name)
    tokenizer.save_pretrained(folder.name)
    text = [Path(argparse.__file__).read_text(encoding="utf-8")[:5000]]
    return model.to("meta"), lambda: as_the_command(folder.name, calibration=text)


def large_language_model() -> Case:
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(_LARGE_MODEL))
    return model, lambda: as_the_command(_LARGE_MODEL)


def as_the_command(model: str, calibration: list[str] | None = None) -> str:
    """All the stages of `xnnquant llm`."""
    result = xnnquant.quantize_language_model(model, calibration=calibration)
    with tempfile.TemporaryDirectory() as folder:
        result.save(folder)
    return str(result.report)


CASES: dict[str, Callable[[], Case]] = {
    "int8": lambda: linears(2048, 24, bits=8),
    "4-bit": lambda: linears(2048, 24, bits=4),
    "wide-int8": lambda: linears(8192, 1, bits=8),
    "wide-4-bit": lambda: linears(8192, 1, bits=4),
    "convolutions": plain_convolutions,
    "segmentation": segmentation,
    "language": language_model,
}
BY_NAME_ONLY: dict[str, Callable[[], Case]] = {"1.7b": large_language_model}


def peak_megabytes() -> float:
    """This process's own peak. `ru_maxrss` would start at the peak of the process that started it."""
    return megabytes("self", "VmHWM")


def megabytes(process: str, field: str) -> float:
    """Nothing for a process that has ended."""
    try:
        found = re.findall(rf"{field}:\s+(\d+)", Path("/proc", process, "status").read_text())
    except OSError:
        return 0
    return sum(map(int, found)) * 1024 / 1e6


def peak_with_the_worker(job: Callable[[], object]) -> float:
    """The most that this process and the worker hold at one time."""
    done = threading.Event()

    def watch() -> float:
        most = 0.0
        while not done.wait(_WATCH_SECONDS):
            worker = HOST._worker
            beside = megabytes(str(worker.process.pid), "VmRSS") if worker else 0
            most = max(most, megabytes("self", "VmRSS") + beside)
        return most

    with ThreadPoolExecutor() as pool:
        peak = pool.submit(watch)
        try:
            job()
        finally:
            done.set()
    return max(peak.result(), peak_megabytes())


def row(name: str) -> str:
    model, build = (CASES | BY_NAME_ONLY)[name]()
    xnnquant.quantize  # noqa: B018  (its imports are no part of the work)
    weights, loaded, start = (
        sum(each.nbytes for each in model.parameters()) / 1e6,
        peak_megabytes(),
        time.perf_counter(),
    )
    together = peak_with_the_worker(build)
    cells = weights, loaded, peak_megabytes(), peak_megabytes() - loaded, together, time.perf_counter() - start
    return " | ".join(["", name, *(f"{cell:,.0f}" for cell in cells), ""]).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(CASES), help=", ".join(CASES | BY_NAME_ONLY))
    names = parser.parse_args().names
    if len(names) == 1:
        print(row(*names))
        return
    print("| Case | Weights, MB | Loaded, MB | Peak, MB | Above loaded | With the worker | Seconds |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for name in names:
        subprocess.run([sys.executable, "-m", "benchmarks.memory", name], check=True)


if __name__ == "__main__":
    main()
