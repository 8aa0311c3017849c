"""The command line. This module imports nothing heavy, so that `--help` answers at once."""

import argparse
import contextlib
import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from xnnquant import __version__
from xnnquant.errors import XnnquantError, XnnquantWarning

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d[\d_]*\.?\d*|\.\d+)\s*([kmg]i?|)b?", text.strip().lower())
    if not match or not (size := round(float(match[1]) * _UNITS[match[2]])):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. Write one such as 90MB, 1.5GB or 500kB")
    return size


def _resolution(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)(?:\s*x\s*([1-9]\d*))?", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a resolution. Write one such as 224 or 640x480")
    return int(match[1]), int(match[2] or match[1])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="xnnquant", description="Quantize models for ExecuTorch's XNNPACK delegate.")
    parser.add_argument("--version", action="version", version=f"xnnquant {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.", allow_abbrev=False)

    quantize = command(
        "quantize", "quantize a pretrained or an exported model, verify it on the runtime, and write a .pte"
    )
    explain = command("explain", "print what quantize would do to each layer; needs no data")
    verify = command("verify", "run any .pte as an app would, and fail if it is too far from the model")
    llm = command("llm", "quantize a language model, verify it, and write a folder for ExecuTorch's runner")
    generate = command("generate", "print the reply of a language model that the llm command wrote")
    speech = command("speech", "quantize a speech model, verify it, and write a folder for ExecuTorch's runner")
    transcribe = command("transcribe", "print the words of a recording, with a model that the speech command wrote")
    for each in (llm, speech):
        each.add_argument("model", help="a Hugging Face name, or a folder")
    verify.add_argument("program", type=Path, help="a .pte file, from any quantizer")
    verify.add_argument("--method", default="forward", metavar="NAME", help="the method that the model stands for")
    for each in (quantize, explain, verify):
        each.add_argument("model", help="a Hugging Face name, a model's folder, or a .pt2 file from torch.export.save")
        each.add_argument("--frames", action="store_true", help="the program takes a camera's uint8 frame")
        each.add_argument("--size", type=_resolution, metavar="WxH", help="of the picture, as 224 or 640x480")
        each.add_argument("--context", type=int, metavar="N", help="the most tokens of a text; by default the model's")
    for each in (quantize, explain, llm, speech):
        each.add_argument(
            "--recipe", type=Path, metavar="FILE", help="YAML or JSON selectors; by default xnnquant chooses"
        )
    quantize.add_argument("-o", "--output", type=Path, metavar="FILE", required=True, help="the .pte to write")
    quantize.add_argument(
        "--calibration",
        type=Path,
        metavar="PATH",
        help="a folder of pictures, or texts in a file or a table; for a .pt2, an .npz, .npy, .safetensors or .pt "
        "with one array for each input, and samples along axis 0",
    )
    quantize.add_argument(
        "--validation", type=Path, metavar="PATH", help="more such samples, to measure the accuracy on"
    )
    quantize.add_argument(
        "--max-drop", type=float, metavar="POINTS", help="search for the fastest program that loses no more accuracy"
    )
    quantize.add_argument("--min-sqnr", type=float, metavar="DB", help="search for the smallest program this accurate")
    quantize.add_argument("--save-recipe", type=Path, metavar="FILE", help="write the selectors that were chosen")
    verify.add_argument("--samples", type=Path, metavar="PATH", help="as for quantize's --calibration")
    verify.add_argument("--max-drop", type=float, metavar="POINTS", help="the most accuracy that it may lose")
    verify.add_argument("--min-sqnr", type=float, metavar="DB", help="the least accuracy; by default 12")
    llm.add_argument("-o", "--output", type=Path, metavar="FOLDER", required=True, help="the folder to write")
    llm.add_argument(
        "--calibration",
        type=Path,
        metavar="PATH",
        help="text, JSON or a table, or with --images a folder of pictures; by default xnnquant makes its own",
    )
    llm.add_argument("--images", action="store_true", help="keep a vision-language model's encoder, to take pictures")
    llm.add_argument("--float-images", action="store_true", help="the same, with pictures as float32, for React Native")
    llm.add_argument("--max-kl", type=float, metavar="KL", help="the smallest program this accurate; by default 0.05")
    llm.add_argument("--device", metavar="D", help="where to calibrate and round, such as cuda; by default the CPU")
    llm.add_argument("--context", type=int, metavar="N", help="how many tokens the cache holds; by default 2048")
    speech.add_argument("-o", "--output", type=Path, metavar="FOLDER", required=True, help="the folder to write")
    speech.add_argument("--calibration", type=Path, metavar="FOLDER", help="recordings; by default a synthetic voice")
    speech.add_argument("--language", metavar="CODE", help="such as en or de; by default the program detects it")
    transcribe.add_argument("folder", type=Path, help="with model.pte, preprocessor.pte and tokenizer.json")
    transcribe.add_argument("audio", type=Path, help="a recording or a video, of any length")
    for each in (quantize, llm, speech):
        each.add_argument("--max-size", type=_size, metavar="SIZE", help="the most accurate program that fits, as 90MB")
        each.add_argument("--target", choices=("phone", "x86"), help="whose time to save; by default a phone's")
        each.add_argument("--report", type=Path, metavar="FILE", help="write the report as an HTML page")
    for each in (quantize, llm, speech, verify):
        each.add_argument(
            "--verify-on",
            action="append",
            default=[],
            metavar="CPU",
            help="also verify on this Arm processor under qemu, such as cortex-a76; may be repeated",
        )
        each.add_argument("--json", type=Path, metavar="FILE", help="write the report as JSON")
    generate.add_argument("folder", type=Path, help="with model.pte and tokenizer.json")
    generate.add_argument("prompt", help="a user's turn, or text to continue for a model without a chat template")
    generate.add_argument(
        "--after",
        nargs=2,
        action="extend",
        default=[],
        metavar=("TURN", "REPLY"),
        help="an earlier turn of the user's, and the model's reply; may be repeated",
    )
    generate.add_argument(
        "--image", type=Path, action="append", metavar="FILE", help="a picture for the first turn; may be repeated"
    )
    generate.add_argument("--system", metavar="TEXT", help="a system prompt")
    generate.add_argument(
        "--thinking", action=argparse.BooleanOptionalAction, help="whether to think first; by default the model decides"
    )
    generate.add_argument("--max-new-tokens", type=int, default=256, metavar="N", help="by default 256")
    inspect = command("inspect", "print a program's methods, its delegates, and the loader and libraries it needs")
    inspect.add_argument("program", type=Path, help="a .pte file")
    return parser


@contextlib.contextmanager
def _without_upstream_noise() -> Iterator[None]:
    """Native code writes to the file descriptors, so they lead nowhere, and Python's streams get copies."""

    def show(message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
        if issubclass(category, XnnquantWarning):
            print(f"warning: {message}", file=sys.stderr)

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = show
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        sys.stderr.flush()
        if sys.stderr is sys.__stderr__:
            real = stack.enter_context(open(os.dup(2), "w", buffering=1, errors="replace"))
            stack.enter_context(contextlib.redirect_stderr(real))
            stack.callback(os.dup2, real.fileno(), 2)
            os.dup2(stack.enter_context(open(os.devnull, "w")).fileno(), 2)
        yield


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # transformers reads it too
    # Between two operators, torch's threads would spin: that doubles the processor time, and worse on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        with _without_upstream_noise():
            from xnnquant.runtime.stack import check_stack

            check_stack()
            from xnnquant.cli import commands

            print(getattr(commands, arguments.command)(arguments))
    except XnnquantError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def run() -> None:
    """The process's entry point. Native libraries also print as the interpreter shuts down, so that is muted."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe's encoding lacks most characters
        sys.stdout.reconfigure(errors="backslashreplace")
    status = main()
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    sys.exit(status)
