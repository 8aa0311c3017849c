"""From a name, a folder or a loaded model to a private float32 model, its tokenizer and its limits."""

import contextlib
import copy
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor, nn

from xnnquant.capture.exporting import copy_model
from xnnquant.capture.reference import SAME_DB
from xnnquant.errors import ConfigError, ModelError, XnnquantError, summary
from xnnquant.graph import scratch
from xnnquant.graph.closeness import first_difference
from xnnquant.graph.tracing import same_random_numbers
from xnnquant.hub import adapters

DEFAULT_CONTEXT = 2048
_LEAST_CONTEXT = 8
_REVISION = "xnnquant_revision"  # on a base model: the one that its adapters name
_NAMED = 4  # weights in a message
_USUAL_PICTURE_SIZE = 224
_LAST_LAYER = re.compile(r"(decode_head\.)?(classifier|score)(\.out_proj|\.\d)?\.weight")  # of a head for classes
# A checkpoint's own settings could otherwise ask for a pickle, or for a kernel from the hub.
WITHOUT_CODE = {"trust_remote_code": False, "weights_only": True, "use_kernels": False, "attn_implementation": None}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
# The first that knows a checkpoint's kind loads it. Without a picture, a vision-language model is its text half.
LANGUAGE_MODELS = ("AutoModelForImageTextToText", "AutoModelForCausalLM")


def import_transformers(oldest: str = "5") -> Any:
    advice = f"Run: pip install 'transformers>={oldest}'"
    try:
        import transformers
    except ImportError as error:
        raise XnnquantError(f"This needs transformers. {advice}") from error
    if Version(transformers.__version__).release < Version(oldest).release:
        raise XnnquantError(f"transformers {transformers.__version__} is too old. {advice}")
    return transformers


def load_language_model(model: object) -> Any:
    loaded = load_model(model, LANGUAGE_MODELS, "a causal language model")
    if loaded.config.is_encoder_decoder or not loaded.can_generate() or loaded.get_output_embeddings() is None:
        raise ModelError(
            f"{type(loaded).__name__} is not a causal language model with an output layer. Load one with "
            "AutoModelForCausalLM; for an encoder and a decoder, use quantize_submodules."
        )
    return loaded


def load_model(model: object, loaders: Sequence[str], kind: str) -> Any:
    """A model of ours to rewire, with weights of its own, and with its adapters merged.

    Args:
        loaders: The names of transformers' classes that may load a checkpoint.
        kind: What those load, for messages.
    """
    transformers = import_transformers()

    def load() -> Any:
        if isinstance(model, str | os.PathLike):
            return _from_checkpoint(transformers, os.fspath(model), loaders, kind)
        return private_copy(_checked(transformers, model))

    with same_random_numbers():
        if adapters.has_adapters(private := load()):
            private = _if_the_same(private, adapters.merged) or _if_the_same(load(), adapters.base_of)
    if private is None:
        raise ModelError("These adapters neither merge nor run without PEFT's own forward. Use others, such as LoRA.")
    return private.requires_grad_(False).eval()


def _checked(transformers: Any, model: Any) -> Any:
    base = adapters.base_of(model)
    if not isinstance(base, transformers.PreTrainedModel):
        raise ModelError(
            f"Expected a Hugging Face name, a folder or a model of transformers, and got a {type(model).__name__}. "
            "For a model of your own, use quantize_submodules."
        )
    adapters.require_mergeable(getattr(model, "active_peft_config", None))
    _require_float(base.config.to_dict(), "The model")
    if empty := [name for name, each in model.named_parameters() if each.is_meta]:
        raise ModelError(f"The model has no values for {_some(empty)}. Pass its name or its folder instead.")
    return model


def private_copy(model: Any) -> Any:
    plain = {id(each): nn.Parameter(scratch.private_copy(each, torch.float32), False) for each in model.parameters()}
    return copy_model(model, plain).to("cpu", torch.float32).eval()


def sharing_weights(model: Any) -> Any:
    """A copy whose modules may be replaced."""
    return copy_model(model, {id(each): each for each in model.parameters()})


def probe_tokens(model: Any) -> Tensor:
    """A few, to see whether a change leaves the model's answer as it was."""
    return torch.arange(3, 11)[None] % model.config.get_text_config().vocab_size


@torch.no_grad()
def _if_the_same(model: Any, change: Callable[[Any], Any]) -> Any:
    """The changed model, or None if it then answers otherwise. `model` is used up."""
    if (base := adapters.base_of(model)).config.is_encoder_decoder:
        return change(model)
    inputs = _probe_inputs(base)
    # For a picture, PEFT's wrapper for a task would pass the arguments of a text on.
    expected = (model if "input_ids" in inputs else base)(**inputs)[0]
    changed = change(model)
    return None if changed is None or first_difference([expected], [changed(**inputs)[0]], SAME_DB) else changed


def _probe_inputs(model: Any) -> dict[str, Tensor]:
    if model.main_input_name != "pixel_values":
        return {"input_ids": probe_tokens(model)}
    size = getattr(model.config, "image_size", _USUAL_PICTURE_SIZE)
    sides = [size, size] if isinstance(size, int) else size
    return {"pixel_values": torch.rand(1, getattr(model.config, "num_channels", 3), *sides)}


@contextlib.contextmanager
def naming_the_model(name: str, kind: str, revision: str | None = None) -> Iterator[None]:
    """Turns whatever a library raises while it loads a model into one message."""
    try:
        yield
    except XnnquantError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise needs_its_own_code(name) from error
        at_revision = f" at the revision {revision!r}, which its adapters name," if revision else ""
        raise ModelError(
            f"Cannot load {name!r}{at_revision} as {kind}. Name one on Hugging Face, or a folder that save_pretrained "
            f"wrote. {summary(error, 400)}"
        ) from error


def needs_its_own_code(name: str) -> ModelError:
    return ModelError(
        f"{name} needs code of its own, and xnnquant runs none from a hub or a folder. If you trust it, load "
        "the model yourself and pass that."
    )


def _from_checkpoint(
    transformers: Any,
    name: str,
    loaders: Sequence[str],
    kind: str,
    revision: str | None = None,
    adapted: Mapping[str, torch.Size] | None = None,
) -> Any:
    """`adapted` has the shapes of the weights that its adapters bring. A new head is among them."""
    with naming_the_model(name, kind, revision):
        if adapter := adapters.adapter_config(transformers, name, revision):
            return _with_its_base(transformers, name, adapter, loaders, kind, revision)
        _require_float(transformers.PreTrainedConfig.get_config_dict(name, revision=revision)[0], name)
        config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        wants_a_language_model = set(loaders) == set(LANGUAGE_MODELS)
        if config.is_encoder_decoder and wants_a_language_model:  # transformers would load the decoder alone
            raise ModelError(
                f"{name} has an encoder and a decoder, so it is not {kind}. For Whisper, use `xnnquant speech`, and "
                "for others quantize_submodules."
            )
        classes = [getattr(transformers, each) for each in loaders]
        loader = next((each for each in classes[:-1] if type(config) in each._model_mapping), classes[-1])
        trained = adapted if adapted and not wants_a_language_model else {}
        _fit_to_the_head(config, trained)
        model, found = loader.from_pretrained(
            name,
            revision=revision,
            config=config,
            dtype="auto",
            ignore_mismatched_sizes=bool(trained),
            output_loading_info=True,
            **WITHOUT_CODE,
        )
    lacking = {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])} - trained.keys()
    require_all_weights(model, found | {"missing_keys": lacking}, name)
    setattr(model, _REVISION, revision)
    return private_copy(model)


def _with_its_base(
    transformers: Any, name: str, adapter: Any, loaders: Sequence[str], kind: str, revision: str | None
) -> Any:
    saved = adapters.saved_shapes(name, revision)
    shapes = {key.removeprefix("base_model.model."): shape for key, shape in saved.items()}
    # Adapters that were trained on the text half alone have the names of that class.
    is_of_the_whole = any(part in key for key in shapes for part in ("language_model.", "text_model."))
    ordered = loaders if is_of_the_whole else loaders[::-1]
    base = _from_checkpoint(transformers, adapter.base_model_name_or_path, ordered, kind, adapter.revision, shapes)
    if base.main_input_name != "pixel_values":
        tokens = len(_stored_tokenizer(transformers, name, revision)) if _has_tokenizer(name, revision) else 0
        adapters.fit_table(base, name, revision, tokens)
    return adapters.attach(base, name, revision)


def _fit_to_the_head(config: Any, trained: Mapping[str, torch.Size]) -> None:
    """Adapters keep a head's weights, but not how many classes it has."""
    for key, shape in trained.items():
        if _LAST_LAYER.fullmatch(key) and shape[0] != config.num_labels:
            config.num_labels = shape[0]


def _without_the_pooler(model: Any, lacking: set[str]) -> set[str]:
    """A bare encoder is often saved without its pooler, and then goes without. Returns what else it lacks."""
    of_the_pooler = {key for key in lacking if key.startswith("pooler.")}
    if of_the_pooler:
        model.pooler = None
    return lacking - of_the_pooler


def _require_float(config: dict[str, Any], name: str) -> None:
    parts = config, config.get("text_config") or {}
    if any(part.get(key) for part in parts for key in ("quantization_config", "quantization", "compression_config")):
        raise ModelError(f"{name} is already quantized. Pass the original, in float32, bfloat16 or float16.")


def require_all_weights(model: Any, found: dict[str, Any], name: str) -> None:
    """transformers fills a missing weight at random, and drops one that its config has no place for."""
    missing, unused = sorted(_without_the_pooler(model, set(found["missing_keys"]))), sorted(found["unexpected_keys"])
    if any(key.endswith((".qweight", ".absmax", ".SCB")) for key in unused):
        _require_float({"quantization": True}, name)
    if missing:
        raise ModelError(
            f"{name} lacks {_some(missing)}, which would be random. "
            + (f"It has {_some(unused)} instead. Give the weights the model's names. " if unused else "")
            + "Save the whole model, with its output layer, through save_pretrained."
        )
    modules = dict(model.named_modules())
    blocks = tuple(f"{path}." for path, module in modules.items() if isinstance(module, nn.ModuleList))
    if getattr(model.config.get_text_config(), "num_nextn_predict_layers", 0):  # further blocks, for speculation
        blocks = tuple(f"{path}." for path in modules if f"{path.rpartition('.')[0]}." in blocks)
    in_blocks = [key for key in unused if key.startswith(blocks) and key.endswith(".weight")]
    if dropped := in_blocks or [key for key in unused if isinstance(modules.get(key.rpartition(".")[0]), nn.Linear)]:
        raise ModelError(f"{name} has {_some(dropped)}, which its config.json leaves out of the model. Mend that file.")


def _some(names: list[str]) -> str:
    first = ", ".join(names[:_NAMED])
    return first if len(names) <= _NAMED else f"{first} and {len(names) - _NAMED} more"


def _names_among(*sources: object) -> list[str | os.PathLike[str]]:
    return [each for each in sources if each and isinstance(each, str | os.PathLike)]


def _revision_of(name: object, model: Any) -> str | None:
    """A base model's tokenizer and processor are those of the same revision as its weights."""
    return getattr(model, _REVISION, None) if name == getattr(model, "name_or_path", None) else None


def find_processor(
    loader: str, is_usable: Callable[[Any], bool], processor: object, model: Any, given: object
) -> tuple[Any, str]:
    """The one that the caller names. By default the one that is stored with the model, or with its adapters' base.

    Args:
        loader: The name of the class of transformers that loads it.
        given: What the caller passed as the model.

    Returns:
        The processor, or None with the cause if a loader gave one.
    """
    names = _names_among(given, model.name_or_path) if processor is None else _names_among(processor)
    cause = ""
    for name in names:
        try:
            found = getattr(import_transformers(), loader).from_pretrained(
                name, revision=_revision_of(name, model), trust_remote_code=False
            )
        except Exception as error:
            cause = f" {summary(error, 300)}"
            continue
        if is_usable(found):
            return found, ""
    return None, cause


def load_tokenizer(tokenizer: Any, model: Any, given: object) -> Any:
    """By default the one that is stored with the model, or with the base of its adapters."""
    if tokenizer is None:
        names = _names_among(given, model.name_or_path)
        tokenizer = next((name for name in names if _has_tokenizer(name, _revision_of(name, model))), None)
        if tokenizer is None:
            raise ConfigError("No tokenizer is stored with this model. Pass tokenizer=, or save one into its folder.")
    if isinstance(tokenizer, str | os.PathLike):
        revision = _revision_of(tokenizer, model)
        template = _processors_template(tokenizer, revision)
        tokenizer = _stored_tokenizer(import_transformers(), tokenizer, revision)
    else:
        template, tokenizer = getattr(tokenizer, "chat_template", None), getattr(tokenizer, "tokenizer", tokenizer)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(
            f"The tokenizer is a {type(tokenizer).__name__}, which cannot be written as tokenizer.json. Pass what "
            "AutoTokenizer.from_pretrained gives."
        )
    if template and not tokenizer.chat_template:  # a model that takes pictures may keep it in its processor
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = template
    return tokenizer


def _processors_template(name: str | os.PathLike[str], revision: str | None) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        if path := import_transformers().utils.cached_file(os.fspath(name), "chat_template.json", revision=revision):
            return json.loads(Path(path).read_bytes()).get("chat_template")
    return None


def _has_tokenizer(name: str | os.PathLike[str], revision: str | None = None) -> bool:
    for file in _TOKENIZER_FILES:
        with contextlib.suppress(OSError):
            if import_transformers().utils.cached_file(os.fspath(name), file, revision=revision):
                return True
    return False


def _stored_tokenizer(transformers: Any, name: str | os.PathLike[str], revision: str | None = None) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(f"Cannot load the tokenizer of {name}. {summary(error, 300)}") from error


def has_the_delta_rule(name: str) -> bool:
    """By its config alone."""
    with contextlib.suppress(OSError):
        config = import_transformers().PreTrainedConfig.get_config_dict(name)[0]
        return "linear_num_value_heads" in (config.get("text_config") or config)
    return False


def fit_context(model: Any, context: object) -> int:
    """The default gives way to a model that has fewer positions."""
    if not isinstance(context, int) or isinstance(context, bool) or context < _LEAST_CONTEXT:
        raise ConfigError(f"context={context!r} must be a whole number of tokens, and at least {_LEAST_CONTEXT}.")
    config = model.config.get_text_config()
    most = getattr(config, "max_position_embeddings", None) or context
    for module in model.modules():
        # These change their frequencies beyond the trained length, which would outdate the cached keys.
        if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
            most = min(most, config.rope_parameters.get("original_max_position_embeddings", most))
            module.rope_type = "default"
    if context > most and context != DEFAULT_CONTEXT:
        raise ConfigError(f"A context of {context} is more than the model's {most} positions. Ask for at most {most}.")
    return min(context, most)
