"""The saved state: one safetensors file, whose metadata holds the converted graph as JSON.

It stores the result and not the way there, so later changes to the rewrites cannot affect it. The tensors are
the graph's, and the metadata key "xnnquant" holds:

    version              STATE_VERSION
    parameters, modules  the float model's parameter names and shapes, and the types of its activation modules
    inputs               each one's name, dtype, layout and fixed or variable sizes; or the constant that export took
    outputs              each one's keys and indices
    graph                operators by name, earlier nodes by position, and each layer's decision
    recipe               the selectors; or, where a recipe cannot hold them, each layer's precision by name
    recovery, notes      for the report
    checksum             the CRC-32 of the other keys as JSON, and then of the tensors in the order of their names
"""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.planning.decisions import Decision, decided_nodes, decision_of
from xnnquant.capture.exporting import FORWARD
from xnnquant.capture.fingerprint import Fingerprint
from xnnquant.capture.signature import Signature, TensorInput, Variable
from xnnquant.config import recipes
from xnnquant.config.grids import ActivationGrid, WeightGrid
from xnnquant.config.schemes import Activations, Scheme
from xnnquant.config.selectors import Config, Selectors
from xnnquant.config.settings import Settings
from xnnquant.deploy.method import Method
from xnnquant.deploy.program import Program
from xnnquant.deploy.verification.truth import Truth
from xnnquant.engine.calibration.gains import Gain
from xnnquant.errors import ConfigError, FileFormatError, summary
from xnnquant.files import PathLike, replacing
from xnnquant.graph import marks
from xnnquant.graph.serialization import decode_graph, encode_graph
from xnnquant.runtime.lowering import LAYER_TAG
from xnnquant.runtime.operators import load_kernels

STATE_VERSION = 1
_KEY = "xnnquant"
# The format has these fields under these names, whatever their classes come to call them.
_DECISION_FIELDS = ("name", "operator", "selector", "reason", "weight", "is_fallback")
_GRID_FIELDS = ("qmin", "qmax", "axis", "group_size", "power_of_two")
_GAIN_FIELDS = ("technique", "layer", "decibels")
_VARIABLE_FIELDS = ("symbol", "low", "high", "traced", "factor", "offset")


def _fields(item: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(item, name) for name in names}


def checksum(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> int:
    """The header counts too, since it holds the activations' scales."""
    total = zlib.crc32(json.dumps({key: item for key, item in header.items() if key != "checksum"}).encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(dtype=torch.uint8).numpy().data, total)
    return total


def _describe(node: Node) -> dict[str, Any] | None:
    if (decision := decision_of(node)) is None:
        return None
    scheme = decision.scheme and {
        "is_dynamic": decision.scheme.is_dynamic,
        **_fields(decision.scheme.weights, _GRID_FIELDS),
    }
    described = _fields(decision, _DECISION_FIELDS) | {"scheme": scheme}
    if decision.is_half:
        described["is_half"] = True
    return described


def _restore(node: Node, described: dict[str, Any]) -> None:
    scheme = described["scheme"]
    if scheme:
        grid = WeightGrid(**{name: value for name, value in scheme.items() if name != "is_dynamic"})
        scheme = Scheme(Activations(ActivationGrid()), Activations(ActivationGrid()), grid, scheme["is_dynamic"])
    node.meta[marks.DECISION] = Decision(**described | {"scheme": scheme})
    node.meta["custom"] = {LAYER_TAG: described["name"]}


def _recipe(settings: Settings, graph: GraphModule) -> dict[str, Any]:
    """The selectors, or where a recipe cannot hold them, the same decisions layer by layer."""
    try:
        return recipes.to_document(settings)
    except ConfigError:
        decisions = [decision for _, decision in decided_nodes(graph) if decision.weight and ":" not in decision.name]
        names: Any = {each.name.partition("#")[0]: _config_of(each) for each in decisions}
        return recipes.to_document(Settings(Selectors(module_names=names, is_automatic=True), target=settings.target))


def _config_of(decision: Decision) -> Config:
    if decision.is_half:
        return torch.float16
    return decision.scheme and decision.scheme.as_preset()


def write_state(path: PathLike, program: Program) -> None:
    (method,) = program.methods.values()
    tensors: dict[str, Tensor] = {}
    try:
        graph = encode_graph(method.graph, tensors, _describe)
    except ValueError as error:
        raise FileFormatError(f"This model's state cannot be saved, because {error}. Keep a recipe instead.") from error
    header = {
        "version": STATE_VERSION,
        **method.source.fingerprint,
        "inputs": [_describe_input(each) for each in method.signature.inputs],
        "outputs": method.signature.output_names,
        "graph": graph,
        "recipe": _recipe(program.settings, method.graph),
        "recovery": [_fields(gain, _GAIN_FIELDS) for gain in program.gains],
        "notes": program.notes,
    }
    header["checksum"] = checksum(header, tensors)
    with replacing(path) as scratch:
        try:
            safetensors.torch.save_file(tensors, scratch, {_KEY: json.dumps(header, separators=(",", ":"))})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error


def _describe_input(spec: object) -> dict[str, Any]:
    if isinstance(spec, TensorInput):
        sizes = [size if isinstance(size, int) else _fields(size, _VARIABLE_FIELDS) for size in spec.sizes]
        return {"name": spec.name, "dtype": str(spec.dtype), "sizes": sizes, "is_channels_last": spec.is_channels_last}
    return {"constant": "a variable number" if isinstance(spec, Variable) else repr(spec)}


@dataclass(frozen=True)
class SavedState:
    path: PathLike
    header: dict[str, Any]
    tensors: dict[str, Tensor]

    def require_model(self, fingerprint: Fingerprint) -> None:
        """Which modules a graph records depends on how it was exported, so only those in both are compared."""
        for part, noun in (("parameters", "parameter"), ("modules", "module")):
            saved, found = self.header[part], fingerprint[part]
            for name in sorted(saved.keys() & found.keys() if part == "modules" else saved.keys() | found.keys()):
                if saved.get(name) != found.get(name):
                    raise FileFormatError(
                        f"{self.path} was saved from another model: the {noun} {name!r} is {saved.get(name, 'absent')} "
                        f"there and {found.get(name, 'absent')} here. Pass the model that was quantized."
                    )

    def signature(self, of_model: Signature) -> Signature:
        """The model's calling convention, with the saved sizes."""
        inputs: list[Any] = []
        for spec, saved in zip(of_model.inputs, self.header["inputs"], strict=True):
            found = _describe_input(spec)
            for key in ("constant", "name", "dtype"):
                if saved.get(key) != found.get(key):
                    raise ValueError(f"the {key} of input {len(inputs)} was {saved.get(key)}, and is {found.get(key)}")
            if isinstance(spec, TensorInput):
                sizes = tuple(size if isinstance(size, int) else Variable(**size) for size in saved["sizes"])
                spec = dataclasses.replace(spec, sizes=sizes, is_channels_last=saved["is_channels_last"])
            inputs.append(spec)
        return dataclasses.replace(of_model, inputs=tuple(inputs))

    def graph(self, input_names: list[str]) -> GraphModule:
        load_kernels()
        return decode_graph(self.header["graph"], self.tensors, _restore, input_names)

    def program(self, method: Method, truth: Truth) -> Program:
        settings = recipes.from_document(self.header["recipe"])
        gains = [Gain(**gain) for gain in self.header["recovery"]]
        return Program({FORWARD: method}, settings, truth, gains, list(self.header["notes"]), is_restored=True)


def read_state(path: PathLike) -> SavedState:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_KEY])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118  (not a dict)
        version = int(header["version"])
    except OSError as error:
        raise FileFormatError(f"Cannot read the state {path}. {summary(error)}") from error
    except KeyError as error:
        raise FileFormatError(f"{path} is not an xnnquant state. Pass a file that save_state wrote.") from error
    except (safetensors.SafetensorError, ValueError, TypeError, RecursionError) as error:
        raise FileFormatError(
            f"{path} is truncated, damaged or not a state file. Save it again. {summary(error)}"
        ) from error
    if version > STATE_VERSION:
        raise FileFormatError(
            f"{path} has state version {version}, and this xnnquant reads up to {STATE_VERSION}. Upgrade xnnquant."
        )
    if header.get("checksum") != checksum(header, tensors):
        raise FileFormatError(f"{path} is damaged: its content does not match its checksum. Save it again.")
    return SavedState(path, header, tensors)
