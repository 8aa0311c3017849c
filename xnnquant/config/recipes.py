"""Selectors as a recipe: plain data, in a YAML file that is pleasant to edit and review."""

import inspect
import re
from collections.abc import Iterable
from typing import Any, NoReturn, get_args

import torch

from xnnquant.config import recipe_file
from xnnquant.config.precisions import FLOAT16, PHONE, Processor
from xnnquant.config.presets import OBSERVERS, get_symmetric_quantization_config
from xnnquant.config.recipe_file import Location
from xnnquant.config.schemes import read_config
from xnnquant.config.selectors import AUTOMATIC, FLOAT, Config, Selectors, type_key
from xnnquant.config.settings import Settings
from xnnquant.errors import ConfigError, FileFormatError, closest
from xnnquant.files import PathLike
from xnnquant.graph import origins
from xnnquant.graph.torch_private import OpOverload, OpOverloadPacket

RECIPE_VERSION = 1
_DEFAULTS = {
    name: each.default for name, each in inspect.signature(get_symmetric_quantization_config).parameters.items()
}
_WORDS = {"observer": OBSERVERS, "power_of_two": ("nearest", "floor"), "target": get_args(Processor)}
_OTHER_BOOLEANS: dict[str | None, bool] = {"yes": True, "on": True, "no": False, "off": False}
_SECTIONS = ("version", "strict", "target", "global", "operator_types", "module_types", "module_names")
_FLOATS = (FLOAT, FLOAT16.value)
_REGEX = "regex:"
_TORCH_MODULES = {
    f"torch.nn.{name}": origins.type_name(kind) for name, kind in vars(torch.nn).items() if isinstance(kind, type)
}
_SHORT_NAMES = {full: short for short, full in _TORCH_MODULES.items()}


def write_recipe(path: PathLike, settings: Settings) -> None:
    recipe_file.write(path, to_document(settings))


def read_recipe(path: PathLike) -> Settings:
    return from_document(*recipe_file.read(path))


def to_document(settings: Settings) -> dict[str, Any]:
    selectors = settings.selectors
    if selectors.filter_fn is not None:
        raise ConfigError(
            "A recipe cannot hold a filter function. Say the same with set_module_name(name, None), "
            "or keep the resolved decisions with save_state."
        )
    everything = AUTOMATIC if selectors.is_automatic else _write_config(selectors.global_config, "global")
    types = {
        _SHORT_NAMES.get(type_key(kind), type_key(kind)): config for kind, config in selectors.module_types.items()
    }
    sections = {
        "operator_types": {str(operator): config for operator, config in selectors.operator_types.items()},
        "module_types": types,
        "module_names": {_write_name(name): config for name, config in selectors.module_names.items()},
    }
    document = {"version": RECIPE_VERSION, "strict": bool(settings.strict), "global": everything}
    if settings.target != PHONE:
        document["target"] = settings.target
    for section, configs in sections.items():
        if configs:
            document[section] = {key: _write_config(config, key) for key, config in configs.items()}
    return document


def _write_name(name: str | re.Pattern[str]) -> str:
    if isinstance(name, str):
        return f"{_REGEX}{re.escape(name)}" if name.startswith(_REGEX) else name
    added_flags = name.flags & ~re.compile(name.pattern).flags
    letters = "".join(letter.lower() for letter in "AIMSX" if added_flags & re.RegexFlag[letter])
    inline_flags = f"(?{letters})" if letters else ""
    return f"{_REGEX}{inline_flags}{name.pattern}"


def _write_config(config: Config, selector: str) -> Any:
    if config is None:
        return FLOAT
    if config is torch.float16:
        return FLOAT16.value
    arguments = read_config(config).preset_arguments()
    if arguments is None:
        raise ConfigError(
            f"The config for {selector!r} has an observer class or specs of its own, which a recipe cannot hold. "
            f"Use get_symmetric_quantization_config with one of the observers {', '.join(OBSERVERS)}."
        )
    return {name: value for name, value in arguments.items() if value != _DEFAULTS[name] or name == "is_per_channel"}


def from_document(document: Any, location: Location | None = None) -> Settings:
    location = location or Location("the recipe")
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is int and version > RECIPE_VERSION:
        _refuse(
            location / "version",
            f"this is version {version}, and this xnnquant reads up to {RECIPE_VERSION}. Upgrade it",
        )
    sections = _mapping(document, location, _SECTIONS)
    if version is True or version != RECIPE_VERSION:
        _refuse(location / "version", f"a recipe needs the line 'version: {RECIPE_VERSION}'")
    is_automatic = _word(sections.get("global")) == AUTOMATIC
    selectors = Selectors(is_automatic=is_automatic)
    if not is_automatic:
        selectors.global_config = _read_config(
            sections.get("global", FLOAT), location / "global", (*_FLOATS, AUTOMATIC)
        )
    readers: Any = {"operator_types": _read_operator, "module_types": _read_type, "module_names": _read_name}
    for section, read_key in readers.items():
        for key, config in _mapping(sections.get(section) or {}, location / section).items():
            where = location / section / key
            getattr(selectors, section)[read_key(key, where)] = _read_config(config, where, _FLOATS)
    strict = _read_argument("strict", sections.get("strict", False), False, location / "strict")
    target = _read_argument("target", sections.get("target", PHONE), PHONE, location / "target")
    return Settings(selectors, strict, target=target)


def _refuse(location: Location, problem: str) -> NoReturn:
    raise FileFormatError(f"{location}: {problem}.")


def _word(value: object) -> str | None:
    return value.strip().lower() if isinstance(value, str) else None


def _mapping(value: object, location: Location, known: Iterable[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        _refuse(
            location, f"expected lines of 'key: value', and found {'nothing' if value is None else repr(value)[:60]}"
        )
    for key in value:
        if known is not None and key not in known:
            _refuse(location / key, f"the key {key!r} is unknown. The closest is {closest(key, known, 1)}")
    return value


def _read_config(value: object, location: Location, words: tuple[str, ...]) -> Config:
    if value is None or _word(value) in (FLOAT, "none"):
        return None
    if _word(value) == FLOAT16.value:
        return torch.float16
    if isinstance(value, str):
        _refuse(
            location,
            f"{value!r} is unknown. Write {closest(value, words, 1)}, or keys such as 'is_per_channel: true'",
        )
    given = _mapping(value, location, _DEFAULTS)
    arguments = {name: _read_argument(name, item, _DEFAULTS[name], location / name) for name, item in given.items()}
    try:
        config = get_symmetric_quantization_config(**arguments)
        read_config(config)
    except ConfigError as error:
        _refuse(location, str(error).rstrip("."))
    return config


def _read_argument(name: str, value: Any, default: Any, location: Location) -> Any:
    words: dict[str, Any] = {word: word for word in _WORDS.get(name, ())}
    if isinstance(default, bool):
        words |= {"true": True, "false": False}
        value = _OTHER_BOOLEANS.get(_word(value), value)
    if (value is None and default is None) or (type(value) is int and not words):
        return value
    word = str(value).strip().lower()
    if word in words:
        return words[word]
    expected = f"The closest is {closest(word, words, 1)}" if words else "It must be a whole number"
    _refuse(location, f"{name} cannot be {repr(value)[:60]}. {expected}")


def _read_operator(key: str, location: Location) -> Any:
    """Looks among the operators that are registered already, and imports none."""
    found: Any = torch.ops
    parts = key.removeprefix("torch.ops.").split(".")
    if len(parts) in (2, 3) and all(part.isidentifier() for part in parts):
        for part in parts:
            found = getattr(found, part, None)
    if not isinstance(found, OpOverload | OpOverloadPacket):
        known = [f"aten.{name}" for name in dir(torch.ops.aten)]
        _refuse(location, f"the operator {key!r} is unknown. The closest is {closest(key, known, 1)}")
    return found


def _read_type(key: str, location: Location) -> str:
    short = key
    if key.startswith("nn."):
        short = f"torch.{key}"
    elif "." not in key:
        short = f"torch.nn.{key}"
    if short in _TORCH_MODULES:
        return _TORCH_MODULES[short]
    if short.rpartition(".")[0] == "torch.nn":
        nearest = closest(short, _TORCH_MODULES, 1)
        _refuse(
            location, f"the type {key!r} is unknown. The closest is {nearest}; name your own as 'package.module.Class'"
        )
    return key


def _read_name(key: str, location: Location) -> str | re.Pattern[str]:
    try:
        return re.compile(key.removeprefix(_REGEX)) if key.startswith(_REGEX) else key
    except re.error as error:
        _refuse(location, f"this is not a regular expression: {error}")
