"""The saved state: one safetensors file, whose metadata holds the converted graph as JSON.

It stores the result and not the way there, so later changes to the rewrites cannot affect it.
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

from xnnquant.backend.lowering import LAYER_TAG
from xnnquant.backend.operators import load_kernels
from xnnquant.capture.signature import Signature, TensorInput, Variable, leaf_names
from xnnquant.config import recipes
from xnnquant.config.schemes import Activations, Scheme
from xnnquant.config.selectors import Selectors
from xnnquant.errors import ConfigError, FileFormatError, summary
from xnnquant.files import PathLike, replacing
from xnnquant.graph import marks, origins
from xnnquant.graph.serialization import decode_graph, encode_graph
from xnnquant.graph.torch_private import pytree
from xnnquant.observers.grids import ActivationGrid, WeightGrid
from xnnquant.planning.decisions import Decision, decided_nodes, decision_of
from xnnquant.program.method import Method
from xnnquant.quantizer import XNNPACKQuantizer, selectors_of
from xnnquant.recovery.gains import Gain
from xnnquant.report.report import Evidence

STATE_VERSION = 1
_KEY = "xnnquant"
_ACTIVATIONS = "torch.nn.modules.activation."

Fingerprint = Mapping[str, Any]


def fingerprint_of(graph: GraphModule) -> Fingerprint:
    """What tells one model from another. The values of the parameters may differ, as after QAT."""
    used = {node.target for node in graph.graph.find_nodes(op="get_attr") if node.users}
    parameters = graph.named_parameters(remove_duplicate=False)
    modules = dict(entry for node in graph.graph.nodes for entry in origins.module_stack(node))
    return {
        "parameters": {name: list(tensor.shape) for name, tensor in parameters if name in used},
        "modules": {path: kind.removeprefix(_ACTIVATIONS) for path, kind in modules.items() if _ACTIVATIONS in kind},
    }


def output_names(signature: Signature) -> list[str]:
    return leaf_names("output", pytree.tree_unflatten(range(signature.out_spec.num_leaves), signature.out_spec))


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
        **dataclasses.asdict(decision.scheme.weights),
    }
    return {field.name: getattr(decision, field.name) for field in dataclasses.fields(decision)} | {"scheme": scheme}


def _restore(node: Node, described: dict[str, Any]) -> None:
    scheme = described["scheme"]
    if scheme:
        grid = WeightGrid(**{name: value for name, value in scheme.items() if name != "is_dynamic"})
        scheme = Scheme(Activations(ActivationGrid()), Activations(ActivationGrid()), grid, scheme["is_dynamic"])
    node.meta[marks.DECISION] = Decision(**described | {"scheme": scheme})
    node.meta["custom"] = {LAYER_TAG: described["name"]}


def _recipe(quantizer: XNNPACKQuantizer, graph: GraphModule) -> dict[str, Any]:
    """The selectors, or where a recipe cannot hold them, the same decisions layer by layer."""
    try:
        return recipes.to_document(selectors_of(quantizer), quantizer.strict)
    except ConfigError:
        decisions = [decision for _, decision in decided_nodes(graph) if decision.weight and ":" not in decision.name]
        names: Any = {each.name.partition("#")[0]: each.scheme and each.scheme.as_preset() for each in decisions}
        return recipes.to_document(Selectors(module_names=names, is_automatic=True), strict=False)


def write_state(
    path: PathLike,
    method: Method,
    quantizer: XNNPACKQuantizer,
    evidence: Evidence,
    fingerprint: Fingerprint,
) -> None:
    tensors: dict[str, Tensor] = {}
    try:
        graph = encode_graph(method.graph, tensors, _describe)
    except ValueError as error:
        raise FileFormatError(f"This model's state cannot be saved, because {error}. Keep a recipe instead.") from error
    header = {
        "version": STATE_VERSION,
        **fingerprint,
        "inputs": [_describe_input(each) for each in method.signature.inputs],
        "outputs": output_names(method.signature),
        "graph": graph,
        "recipe": _recipe(quantizer, method.graph),
        "recovery": [dataclasses.asdict(gain) for gain in evidence.gains],
        "notes": evidence.notes,
    }
    header["checksum"] = checksum(header, tensors)
    with replacing(path) as scratch:
        try:
            safetensors.torch.save_file(tensors, scratch, {_KEY: json.dumps(header, separators=(",", ":"))})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error


def _describe_input(spec: object) -> dict[str, Any]:
    if isinstance(spec, TensorInput):
        return dataclasses.asdict(spec) | {"dtype": str(spec.dtype)}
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

    def evidence(self) -> Evidence:
        return Evidence(None, [], [Gain(**gain) for gain in self.header["recovery"]], list(self.header["notes"]))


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
