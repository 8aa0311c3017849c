"""Which config each operator gets.

The filter function can veto; otherwise module name beats module type beats operator type beats
global, the innermost module wins within a kind, and None means float at every level.
"""

import fnmatch
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import QuantizationConfig

from xnnquant.config.schemes import Scheme, read_config
from xnnquant.errors import closest
from xnnquant.graph import call_names, layers, marks, origins
from xnnquant.graph.nodes import aten, calls, operator_name
from xnnquant.graph.torch_private import OpOverload

Name = str | re.Pattern[str]
Config: TypeAlias = QuantizationConfig | torch.dtype | None  # the one dtype is float16, and None is float32
GLOBAL, FILTER, AUTOMATIC = "global", "filter function", "automatic"
FLOAT = "float"


@dataclass(frozen=True)
class Choice:
    """What the selectors ask of one operator. Without a scheme it stays float."""

    scheme: Scheme | None = None
    selector: str = ""
    is_direct: bool = False  # the selector names this very layer, and not something around it
    is_half: bool = False  # without a scheme: float16, where the delegate has that

    @property
    def is_veto(self) -> bool:
        """Whether the user singled this operator out to stay float32."""
        return self.scheme is None and not self.is_half and self.selector not in ("", GLOBAL, AUTOMATIC)

    @property
    def asks_for_static(self) -> bool:
        return self.scheme is not None and not self.scheme.is_dynamic


def choice_of(node: Node) -> Choice:
    return node.meta.get(marks.CHOICE) or Choice()


@dataclass
class Selectors:
    global_config: Config = None
    operator_types: dict[Any, Config] = field(default_factory=dict)
    module_types: dict[Any, Config] = field(default_factory=dict)
    module_names: dict[Name, Config] = field(default_factory=dict)
    filter_fn: Callable[[Node], bool] | None = None
    is_automatic: bool = False  # xnnquant chooses for the operators that no selector decides

    def configs(self) -> list[QuantizationConfig]:
        keyed = (*self.operator_types.values(), *self.module_types.values(), *self.module_names.values())
        return [config for config in (self.global_config, *keyed) if isinstance(config, QuantizationConfig)]


class _Match(NamedTuple):
    depth: int
    order: int  # when the selector was set, among those of its kind
    label: str
    config: Config
    is_direct: bool


def name_label(name: Name) -> str:
    return f"name {name!r}" if isinstance(name, str) else f"name regex {name.pattern!r}"


def type_key(kind: Any) -> str:
    """Module types are compared by qualified name, which is all that a graph or a recipe holds."""
    return kind if isinstance(kind, str) else origins.type_name(kind)


class Resolver:
    """Applies selectors to the nodes of one graph, and remembers what the user should be told."""

    def __init__(self, selectors: Selectors, graph: GraphModule) -> None:
        self._selectors = selectors
        self._scheme = functools.cache(read_config)
        names = [(order, name, config) for order, (name, config) in enumerate(selectors.module_names.items())]
        self._exact = {name: (order, config) for order, name, config in names if not _is_pattern(name)}
        self._patterns = [(order, name, config) for order, name, config in names if _is_pattern(name)]
        self._used: set[str] = set()
        self._uncalled: dict[str, list[str]] = graph.meta.get(marks.UNCALLED_NAMES, {})
        self._paths = {path for node in graph.graph.nodes for path in _real_paths(node)}
        self._rows: list[str] = []
        # A pattern goes by a module's other names only if it would match nothing without them.
        self._idle_patterns = {
            name for _, name, _ in self._patterns if not any(_matches(name, path) for path in self._paths - {""})
        }
        self._types: set[str] = set()
        self._operators: set[str] = set()
        self._overruled: dict[tuple[str, str], str] = {}

    def choose(self, node: Node) -> Choice:
        kinds = [self._by_name(node), self._by_type(node), self._by_operator(node)]
        if self._selectors.filter_fn and not self._selectors.filter_fn(node):
            return Choice(None, FILTER)
        for matches in filter(None, kinds):
            winner, first = max(matches, key=lambda match: match[:2]), min(matches, key=lambda match: match.order)
            if None not in (first.config, winner.config) and first.config != winner.config and layers.weight_of(node):
                self._overruled.setdefault((winner.label, first.label), origins.module_path(node))
            return self._choice(winner.config, winner.label, winner.is_direct)
        config = self._selectors.global_config
        return self._choice(config, GLOBAL) if config else Choice()

    def _choice(self, config: Config, selector: str, is_direct: bool = False) -> Choice:
        if isinstance(config, torch.dtype):
            return Choice(None, selector, is_direct, is_half=True)
        return Choice(config and self._scheme(config), selector, is_direct)

    def _by_name(self, node: Node) -> list[_Match]:
        weight = layers.own_weight_path(node)
        depths = _real_paths(node)
        innermost = max(depths.values())
        if weight:
            depths[weight] = innermost
        others = self._other_paths(node, depths)
        matches = []
        for path, depth in (others | depths).items():
            if path in self._exact:
                order, config = self._exact[path]
                matches.append(_Match(depth + (path == weight), order, name_label(path), config, depth >= innermost))
        call = node.meta.get(marks.CALL, "")
        if call and call in self._exact and not layers.any_weight_of(node):
            order, config = self._exact[call]
            matches.append(_Match(innermost + 1, order, name_label(call), config, True))
        self._used.update(match.label for match in matches)
        best_exact = max((match[:2] for match in matches), default=(-1, -1))
        for order, name, config in self._patterns:
            paths = others if name in self._idle_patterns and others else {}
            if found := [depth for path, depth in (paths | depths).items() if path and _matches(name, path)]:
                self._used.add(name_label(name))
                # 'blocks.*' also matches every leaf, which must not let it outrank the exact name 'blocks.0'.
                depth = max(found) if (min(found), order) > best_exact else min(found)
                matches.append(_Match(depth, order, name_label(name), config, max(found) == innermost))
        return matches

    def _other_paths(self, node: Node, depths: Mapping[str, int]) -> dict[str, int]:
        """Export's paths for this node's modules, and the second names of shared ones. None names another module."""
        found = {}
        for exported, _ in origins.exported_stack(node):
            found.update({path: _depth(path) for path in origins.prefixes(exported)})
        for shared in depths.keys() & self._uncalled.keys():
            inside = [path for path in depths if origins.is_within(path, shared)]
            for name in self._uncalled[shared]:
                found.update({path: min(_depth(path), depths[shared] - 1) for path in origins.prefixes(name)})
                found.update({name + path.removeprefix(shared): depths[path] for path in inside})
        return {path: depth for path, depth in found.items() if path not in self._paths}

    def has_unmatched_names(self) -> bool:
        return any(name_label(name) not in self._used for name in self._exact)

    def choose_rows(self, rows: Mapping[Node, str]) -> dict[Node, Choice]:
        """For the rows of the rewritten graph, what the names ask that have matched nothing in the exported one."""
        self._rows = list(rows.values())
        left = [str(name) for name in self._exact if name_label(name) not in self._used]
        chosen = {}
        for name in sorted(left, key=len):  # one step of a call overrules the whole call
            nodes = _rows_named(name, rows)
            if nodes or self._is_added_later(name):
                self._used.add(name_label(name))
            chosen.update(dict.fromkeys(nodes, self._choice(self._exact[name][1], name_label(name), True)))
        return chosen

    def _is_added_later(self, name: str) -> bool:
        """Whether this is a report's name for an operator that a technique adds, and which is float in any case."""
        path, _, operator = name.rpartition(":")
        return path in self._paths and operator.partition("#")[0] in (call_names.SMOOTHING, call_names.ROTATION)

    def _by_type(self, node: Node) -> list[_Match]:
        stack = [kind for _, kind in origins.module_stack(node)]
        self._types.update(stack)
        matches = [
            _Match(depth, order, _type_label(kind), config, depth == len(stack) - 1)
            for order, (kind, config) in enumerate(self._selectors.module_types.items())
            for depth, found in enumerate(stack)
            if found == type_key(kind)
        ]
        self._used.update(match.label for match in matches)
        return matches

    def _by_operator(self, node: Node) -> list[_Match]:
        target = node.meta.get(marks.OPERATOR, node.target)
        self._operators.add(operator_name(target))
        matches = [
            _Match(closeness, order, f"operator {wanted}", config, True)
            for order, (wanted, config) in enumerate(self._selectors.operator_types.items())
            if (closeness := _operator_closeness(wanted, target, node))
        ]
        self._used.update(match.label for match in matches)
        return matches

    def unmatched(self) -> dict[str, str]:
        """A sentence for each selector that has matched no node."""
        selectors, short_types = self._selectors, [kind.rpartition(".")[2] for kind in self._types]
        candidates: list[tuple[str, Any, str, Iterable[str]]] = [
            *((name_label(n), getattr(n, "pattern", n), "modules", self._alike(n)) for n in selectors.module_names),
            *((_type_label(t), type_key(t).rpartition(".")[2], "types", short_types) for t in selectors.module_types),
            *((f"operator {o}", operator_name(o), "operators", self._operators) for o in selectors.operator_types),
        ]
        return {
            label: f"The selector {label} matches nothing that runs. The closest {noun} are {closest(word, real)}."
            for label, word, noun, real in candidates
            if label not in self._used
        }

    def _alike(self, name: Name) -> Iterable[str]:
        """The names of this one's kind: those of rows, or those of modules."""
        is_a_row = isinstance(name, str) and (":" in name or "#" in name)
        return self._rows if is_a_row else self._paths - {""}

    def differences_from_stock(self) -> list[str]:
        return [
            f"For {path!r}, the selector {winner} wins over {first}. ExecuTorch's quantizer would have used "
            f"{first}, because it was set first. Set {winner} first to make both agree."
            for (winner, first), path in self._overruled.items()
        ]


def _depth(path: str) -> int:
    return path.count(".") + 1


def _real_paths(node: Node) -> dict[str, int]:
    """The modules that a node is in, or whose weight it applies, each with its depth."""
    owners = [path for path, _ in origins.module_stack(node)]
    weight = layers.own_weight_path(node)
    if weight:
        owners.append(weight.rpartition(".")[0])
    return {"": 0} | {path: _depth(path) for owner in owners for path in origins.prefixes(owner)}


def _rows_named(name: str, rows: Mapping[Node, str]) -> list[Node]:
    """That row with its later calls or steps. For a step that these rewrites have not made, the whole call."""
    found = []
    for node, row in rows.items():
        whole = call_names.call_of_step(row)
        if whole != node.meta.get(marks.CALL):
            whole = row.partition("#")[0]
        if name in (row, whole):
            found.append(node)
    call = call_names.call_of_step(name)
    return found or [node for node in rows if node.meta.get(marks.CALL) == call]


def _type_label(kind: Any) -> str:
    return f"type {type_key(kind).rpartition('.')[2]}"


def _is_pattern(name: Name) -> bool:
    return not isinstance(name, str) or "*" in name


def _matches(name: Name, path: str) -> bool:
    return fnmatch.fnmatchcase(path, name) if isinstance(name, str) else bool(name.fullmatch(path))


def _operator_closeness(wanted: Any, target: Any, node: Node) -> int:
    """3 for the very overload, 2 for another spelling of the operator, 1 for the same work, and 0 for none."""
    if wanted == target and isinstance(wanted, OpOverload):
        return 3
    if operator_name(wanted) == operator_name(target):
        return 2
    weight = layers.weight_of(node)
    if operator_name(wanted) == "linear":
        return int(calls(node, *layers.MATMULS) and weight is not None)
    if operator_name(wanted) == "convolution":
        return int(calls(node, *layers.CONVOLUTIONS, *layers.CONV3D))
    if calls(node, aten.convolution.default) and weight is not None:
        kind = "conv_transpose" if node.args[6] else "conv"
        return int(operator_name(wanted) == f"{kind}{weight.meta['val'].dim() - 2}d")
    return 0
