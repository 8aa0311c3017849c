"""What each command does. Each returns the text to print."""

import functools
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from xnnquant import progress
from xnnquant.annotation import pipeline
from xnnquant.annotation.planning.decisions import Plan
from xnnquant.api import quantizing, tuning, verifying
from xnnquant.api.options import checked_settings
from xnnquant.api.results import QuantizedModel
from xnnquant.capture.exporting import capture
from xnnquant.capture.signature import Signature
from xnnquant.cli.data_files import read_calibration
from xnnquant.errors import ConfigError, FileFormatError, summary
from xnnquant.graph.torch_private import pytree
from xnnquant.hub.folder import PROGRAM_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, check_folder
from xnnquant.hub.loading import DEFAULT_CONTEXT, has_the_delta_rule, import_transformers
from xnnquant.hub.pretrained.checkpoints import identify
from xnnquant.hub.pretrained.model import LABELS_FILE
from xnnquant.hub.pretrained.opening import open_pretrained
from xnnquant.hub.pretrained.quantizing import quantize_pretrained
from xnnquant.hub.pretrained.verifying import verify_pretrained
from xnnquant.hub.result import TaskResult
from xnnquant.hub.speech.quantizing import quantize_speech_model
from xnnquant.hub.speech.runner import PREPROCESSOR_FILE, Transcriber
from xnnquant.hub.text.chat import turns
from xnnquant.hub.text.generation import Generator
from xnnquant.hub.text.quantizing import quantize_language_model
from xnnquant.hub.vision.runner import PictureGenerator
from xnnquant.quantizer import XNNPACKQuantizer
from xnnquant.runtime.summary import describe_methods, summarize
from xnnquant.runtime.targets import HOST, arm_targets


def _load_model(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise FileFormatError(f"There is no model file {path}.")
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise FileFormatError(
            f"{path} is not a model that torch.export.save wrote. For a checkpoint of timm or transformers, name its "
            f"folder. {summary(error, 200)}"
        ) from error


def _quantizer(recipe: Path | None) -> XNNPACKQuantizer | None:
    return XNNPACKQuantizer.from_recipe(recipe) if recipe else None


def _example(model: ExportedProgram, signature: Signature, path: Path) -> dict[str, Any]:
    if model.example_inputs is None:
        raise FileFormatError(f"{path} holds no example inputs. Save the program as torch.export.export returned it.")
    return signature.by_name(pytree.tree_leaves(model.example_inputs))


def _check_outputs(inputs: Iterable[Path | None], outputs: Iterable[Path | None], folder: Path | None = None) -> None:
    """Before minutes of work, and so that a slip cannot overwrite an input. The command will make `folder`."""
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        parent = path.resolve().parent
        if path.is_dir() or not (parent.is_dir() or (folder and parent == folder.resolve())):
            raise FileFormatError(f"Cannot write {path}. Name a file in a folder that exists.")
        if path.resolve() in taken:
            raise FileFormatError(f"{path} is named twice, and would be overwritten. Give each file its own name.")
        taken.add(path.resolve())


def _deliver(result: QuantizedModel | TaskResult, arguments: Namespace, min_sqnr: float | None = None) -> str:
    result.save(arguments.output, verify_on=arguments.verify_on, min_sqnr=min_sqnr)
    if arguments.report:
        result.report.to_html(arguments.report)
    if arguments.json:
        result.report.to_json(arguments.json)
    return f"{result.report}\n\nWrote {arguments.output}"


def _exported_path(arguments: Namespace) -> Path | None:
    """None where the model is a pretrained one's name or folder."""
    path = Path(arguments.model)
    if not (path.is_file() or (path.suffix.lower() == ".pt2" and not path.is_dir())):
        return None
    for name in ("frames", "size", "context", "max_drop"):
        value = getattr(arguments, name, None)
        if value is not None and value is not False:
            flag = f"--{name.replace('_', '-')}"
            raise ConfigError(f"{flag} is for a pretrained model's name or folder, and {path} is a file. Leave it out.")
    return path


def _form(arguments: Namespace) -> dict[str, Any]:
    """What the flags say of a pretrained model's inputs."""
    form = {"frames": arguments.frames or None, "size": arguments.size, "context": arguments.context}
    return {name: value for name, value in form.items() if value is not None}


def quantize(arguments: Namespace) -> str:
    arm_targets(arguments.verify_on)  # a missing tool is named before minutes of work
    path = _exported_path(arguments)
    result = _quantize_exported(path, arguments) if path else _quantize_pretrained(arguments)
    text = _deliver(result, arguments, arguments.min_sqnr)
    if arguments.save_recipe:
        result.quantizer.save_recipe(arguments.save_recipe)
    return text


def _quantize_pretrained(arguments: Namespace) -> QuantizedModel:
    folder = arguments.output.parent
    check_folder(folder, writes_a_tokenizer=identify(arguments.model).kind.takes_text)
    beside = folder / TOKENIZER_FILE, folder / LABELS_FILE
    _check_outputs(
        (arguments.calibration, arguments.validation, arguments.recipe),
        (arguments.output, *beside, arguments.report, arguments.json, arguments.save_recipe),
        folder,
    )
    return quantize_pretrained(
        arguments.model,
        arguments.calibration,
        validation=arguments.validation,
        max_drop=arguments.max_drop,
        min_sqnr=arguments.min_sqnr,
        max_bytes=arguments.max_size,
        quantizer=_quantizer(arguments.recipe),
        target=arguments.target,
        **_form(arguments),
    )


def _quantize_exported(path: Path, arguments: Namespace) -> QuantizedModel:
    _check_outputs(
        (path, arguments.calibration, arguments.validation, arguments.recipe),
        (arguments.output, arguments.report, arguments.json, arguments.save_recipe),
    )
    quantizer, model = _quantizer(arguments.recipe), _load_model(path)
    signature = Signature.of(model.module())
    example = _example(model, signature, path)
    samples, validation = (
        each and read_calibration(each, signature, example) for each in (arguments.calibration, arguments.validation)
    )
    if arguments.min_sqnr is None and arguments.max_size is None:
        return quantizing.quantize(
            model, example, samples, quantizer=quantizer, validation=validation, target=arguments.target
        )
    budget = {"min_sqnr": arguments.min_sqnr, "max_bytes": arguments.max_size, "target": arguments.target}
    return tuning.tune(model, example, samples, quantizer=quantizer, validation=validation, **budget)


def verify(arguments: Namespace) -> str:
    path = _exported_path(arguments)
    _check_outputs((arguments.program, path, arguments.samples), [arguments.json])
    options = {"method": arguments.method, "min_sqnr": arguments.min_sqnr, "verify_on": arguments.verify_on}
    if path is None:
        options["max_drop"] = arguments.max_drop
        report = verify_pretrained(arguments.program, arguments.model, arguments.samples, _form(arguments), **options)
    elif arguments.samples is None:
        raise ConfigError("The program must be compared on real inputs. Name a file of them with --samples.")
    else:
        model = _load_model(path)
        signature = Signature.of(model.module())
        samples = read_calibration(arguments.samples, signature, _example(model, signature, path))
        report = verifying.verify(arguments.program, model, samples, **options)
    report.to_json(arguments.json)
    return f"{report}\n\n{arguments.program} agrees with the model."


def _check_a_tasks_outputs(arguments: Namespace, *companions: str) -> None:
    """The folder gets the program, and these files beside it."""
    check_folder(arguments.output)
    outputs = [arguments.output / name for name in (PROGRAM_FILE, *companions)]
    outputs += [arguments.report, arguments.json]
    _check_outputs((arguments.calibration, arguments.recipe), outputs, arguments.output)


def llm(arguments: Namespace) -> str:
    _check_a_tasks_outputs(arguments, TOKENIZER_FILE, TOKENIZER_CONFIG_FILE)
    if any(target is not HOST for target in arm_targets(arguments.verify_on)) and has_the_delta_rule(arguments.model):
        raise ConfigError("The Arm runner lacks the kernel for this model's gated delta rule. Leave --verify-on out.")
    import_transformers().logging.disable_progress_bar()
    result = quantize_language_model(
        arguments.model,
        calibration=arguments.calibration,
        context=DEFAULT_CONTEXT if arguments.context is None else arguments.context,
        max_kl=arguments.max_kl,
        max_bytes=arguments.max_size,
        quantizer=_quantizer(arguments.recipe),
        device=arguments.device,
        images=arguments.images,
        float_images=arguments.float_images,
        target=arguments.target,
    )
    with progress.every_stage():
        return _deliver(result, arguments)


def generate(arguments: Namespace) -> str:
    show = functools.partial(print, end="", flush=True)
    prompt = turns(*arguments.after, arguments.prompt) if arguments.after else arguments.prompt
    generator = Generator.of_folder(arguments.folder, PictureGenerator)
    generator.generate(prompt, arguments.max_new_tokens, show, arguments.system, arguments.thinking, arguments.image)
    return ""


def speech(arguments: Namespace) -> str:
    _check_a_tasks_outputs(arguments, PREPROCESSOR_FILE, TOKENIZER_FILE)
    arm_targets(arguments.verify_on)
    import_transformers().logging.disable_progress_bar()
    result = quantize_speech_model(
        arguments.model,
        calibration=arguments.calibration,
        language=arguments.language,
        max_bytes=arguments.max_size,
        quantizer=_quantizer(arguments.recipe),
        target=arguments.target,
    )
    with progress.every_stage():
        return _deliver(result, arguments)


def transcribe(arguments: Namespace) -> str:
    Transcriber.of_folder(arguments.folder).transcribe(arguments.audio, functools.partial(print, end="", flush=True))
    return ""


def explain(arguments: Namespace) -> str:
    quantizer = _quantizer(arguments.recipe)
    path = _exported_path(arguments)
    if path is None:
        pretrained, _ = open_pretrained(identify(arguments.model), {}, **_form(arguments))
        graph = capture(pretrained.module, pretrained.example(), pretrained.dynamic_shapes).graph
    else:
        model = _load_model(path)
        graph = capture(model, _example(model, Signature.of(model.module()), path)).graph
    pipeline.plan(checked_settings(quantizer, None), [graph])
    return str(Plan.of(graph))


def inspect(arguments: Namespace) -> str:
    try:
        program = arguments.program.read_bytes()
        return f"{describe_methods(program)}\n{summarize(program)}"
    except OSError as error:
        raise FileFormatError(f"Cannot read {arguments.program}: {error.strerror}.") from error
    except FileFormatError as error:
        raise FileFormatError(f"{arguments.program}: {error}") from error
