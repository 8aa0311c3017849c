"""Which kind of model a name or a folder holds, and which library loads it. Only its small files are read."""

import importlib
import json
import os
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch import nn

from xnnquant.errors import ModelError, XnnquantError
from xnnquant.hub import adapters
from xnnquant.hub.loading import import_transformers, naming_the_model, needs_its_own_code
from xnnquant.hub.pretrained.model import Kind

_KINDS_BY_ENDING = {
    "ForImageClassification": Kind.PICTURE_CLASSES,
    "ForImageClassificationWithTeacher": Kind.PICTURE_CLASSES,
    "ForObjectDetection": Kind.DETECTION,
    "Segmentation": Kind.SEGMENTATION,
    "ForDepthEstimation": Kind.DEPTH,
    "Backbone": Kind.PICTURE_FEATURES,
    "VisionModelWithProjection": Kind.PICTURE_FEATURES,
    "ForSequenceClassification": Kind.TEXT_CLASSES,
    "ForTokenClassification": Kind.TAGS,
}
_LOADERS_BY_ADAPTERS_TASK = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "FEATURE_EXTRACTION": "AutoModel",
}
_OTHER_KINDS = (
    "xnnquant takes models for image classes, features, detection, segmentation and depth, and text classifiers, "
    "taggers, rerankers and embedders by name. For a language model use `xnnquant llm`, and for Whisper "
    "`xnnquant speech`. For any other, pass the module to xnnquant.quantize, or its .pt2 to the command."
)


class Checkpoint(NamedTuple):
    model: Any  # its name or its folder, or the loaded model
    kind: Kind
    library: Literal["timm", "transformers", "sentence_transformers"]
    loader: str = ""  # the class of transformers
    base: str = ""  # where `model` holds only adapters, the name of what they adapt
    revision: str | None = None  # of that


def import_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("_", "-")
        raise XnnquantError(f"This needs {package}. Run: pip install 'xnnquant[pretrained]'") from error


def stored_json(name: str, file: str) -> Any:
    """None if the model has no such file."""
    if os.path.isdir(name):
        path = Path(name, file)
        return json.loads(path.read_bytes()) if path.is_file() else None
    hub = import_extra("huggingface_hub")
    try:
        return json.loads(Path(hub.hf_hub_download(name, file)).read_bytes())
    except hub.errors.EntryNotFoundError:
        return None


def identify(model: object) -> Checkpoint:
    """Raises a ModelError for a model of another kind."""
    if isinstance(model, nn.Module):
        return _of_a_module(model)
    if not isinstance(model, str | os.PathLike):
        raise ModelError(f"Expected a Hugging Face name, a folder or a loaded model, and got a {type(model).__name__}.")
    name = os.fspath(model)
    if os.path.isfile(name):
        raise ModelError(f"{name} is a file. Name the folder that holds the weights and their config.json.")
    with naming_the_model(name, "a pretrained model"):
        return _of_a_name(name)


def _of_a_module(model: Any) -> Checkpoint:
    base = adapters.base_of(model)
    libraries = {kind.__module__.partition(".")[0] for kind in type(base).__mro__}
    if "sentence_transformers" in libraries and base.model_type == "SentenceTransformer":
        return Checkpoint(model, Kind.EMBEDDING, "sentence_transformers")
    if "transformers" in libraries:
        return Checkpoint(model, _kind_of(type(base), base.config, "The model"), "transformers")
    if hasattr(base, "pretrained_cfg"):
        return Checkpoint(model, Kind.PICTURE_CLASSES if base.num_classes else Kind.PICTURE_FEATURES, "timm")
    raise ModelError(f"The model is a {type(model).__name__}, which is another kind. {_OTHER_KINDS}")


def _of_a_name(name: str) -> Checkpoint:
    config = stored_json(name, "config.json") or {}
    if "architecture" in config:
        has_classes = config.get("num_classes", config.get("pretrained_cfg", {}).get("num_classes"))
        return Checkpoint(name, Kind.PICTURE_CLASSES if has_classes else Kind.PICTURE_FEATURES, "timm")

    modules = stored_json(name, "modules.json")
    if modules:
        saved_as = (stored_json(name, "config_sentence_transformers.json") or {}).get("model_type")
        if saved_as in (None, "SentenceTransformer"):
            return Checkpoint(name, Kind.EMBEDDING, "sentence_transformers")
        if saved_as != "CrossEncoder" or len(modules) > 1:
            raise ModelError(f"{name} is a {saved_as} of {len(modules)} modules, which is another kind. {_OTHER_KINDS}")

    transformers = import_transformers()
    adapter = None if config else adapters.adapter_config(transformers, name, None)
    if not config and not adapter:
        raise ModelError(
            f"{name} has no config.json, or cannot be reached. Name a model on Hugging Face, or a folder that "
            "save_pretrained or timm's save_for_hf wrote."
        )
    base = adapter.base_model_name_or_path if adapter else name
    revision = adapter.revision if adapter else None
    if adapter and _is_from(adapter, "timm"):
        return _of_a_name(base)._replace(model=name, base=base, revision=revision)
    stored = transformers.AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=False)
    loader = _class_of(transformers, stored, adapter)
    if loader is None:
        raise needs_its_own_code(name)
    if adapter and loader.__name__.endswith("Model") and stored_json(base, "modules.json"):  # the base has the pooling
        return _of_a_name(base)._replace(model=name, loader=loader.__name__, base=base)
    return Checkpoint(name, _kind_of(loader, stored, name), "transformers", loader.__name__)


def _is_from(adapter: Any, library: str) -> bool:
    """Whether the adapters were trained on a model of that library."""
    return (adapter.auto_mapping or {}).get("parent_library", "").partition(".")[0] == library


def _class_of(transformers: Any, config: Any, adapter: Any) -> Any:
    """Adapters may put a head on their base that it was not saved with. None if transformers lacks the class."""
    task = getattr(adapter, "task_type", None)
    if task in _LOADERS_BY_ADAPTERS_TASK:
        return getattr(transformers, _LOADERS_BY_ADAPTERS_TASK[task])._model_mapping[type(config)]
    adapted = (getattr(adapter, "auto_mapping", None) or {}).get("base_model_class")
    if not adapted and not config.architectures:
        return transformers.AutoModel._model_mapping[type(config)]
    found = getattr(transformers, adapted or config.architectures[0], None)
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def _kind_of(model_class: Any, config: Any, name: str) -> Kind:
    class_name = model_class.__name__
    is_bare = class_name.endswith("Model") and not class_name.endswith(("HeadModel", "HeadsModel"))
    has_one_tower = not hasattr(config, "text_config") and not config.is_encoder_decoder
    for ending, kind in _KINDS_BY_ENDING.items():
        if class_name.endswith(ending) and (kind.takes_text or model_class.main_input_name == "pixel_values"):
            return kind
    if is_bare and has_one_tower and model_class.main_input_name == "pixel_values":
        return Kind.PICTURE_FEATURES
    is_an_encoder = type(config) in import_transformers().MODEL_FOR_MASKED_LM_MAPPING
    if is_bare and has_one_tower and is_an_encoder:
        return Kind.EMBEDDING
    raise ModelError(f"{name} is a {class_name}, which is another kind of model. {_OTHER_KINDS}")
