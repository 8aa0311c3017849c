"""The names that `named_modules()` gives the modules around each operator.

Export records the way by which `forward` reached a module, which need not be its name. Once a model shares any module,
an item of a sliced list is 'blocks.slice(1, None, None).0', and the child of a module whose `forward` was replaced is
just 'conv'. The paths of the weights stay right, so they settle what the structure leaves open.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn
from torch.fx import GraphModule, Node

from xnnquant.graph import attributes, marks, origins

_SLICED_ITEM = re.compile(r"\.slice\((None|-?\d+), (None|-?\d+), (None|-?\d+)\)(?:\.([^.]+))?")
_THROUGH_A_METHOD = re.compile(r"\.\w+\.__self__")  # as strict export reaches the owner of a replaced `forward`

_Call = tuple[str, ...]  # one call of a module: export's keys for the calls that it is in, and its own


class _Paths(NamedTuple):
    exported: str
    real: str


def note_shared_modules(graph: GraphModule, model: nn.Module) -> None:
    """Record which paths are one module. Without the model, only its weights would show that."""
    paths = defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        paths[id(module)].append(path)
    graph.meta[marks.SHARED_MODULES] = [group for group in paths.values() if len(group) > 1]


def mark_module_paths(graph: GraphModule) -> None:
    """Give each node of an exported graph the real paths of its modules, and the graph their other names."""
    tensors = _Tensors(graph)
    finder = _PathFinder(graph, tensors)
    for node in graph.graph.nodes:
        node.meta[marks.MODULES] = finder.paths_around(node)
    graph.meta[marks.UNCALLED_NAMES] = _uncalled_names(graph, tensors)


def _joined(*paths: str) -> str:
    return ".".join(filter(None, paths))


def _below(path: str, ancestor: str) -> str:
    return path.removeprefix(ancestor).removeprefix(".")


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


class _Tensors:
    """The graph's parameters and buffers, also those that it does not read."""

    def __init__(self, graph: GraphModule) -> None:
        self._graph = graph
        roots = {stack[0][0] for stack in map(origins.exported_stack, graph.graph.nodes) if stack}
        self.root = roots.pop() if len(roots) == 1 else ""  # of a part, its path in the whole model
        self.identities: dict[str, int] = {}
        self._paths: dict[int, list[str]] = defaultdict(list)
        stored = [*graph.named_parameters(remove_duplicate=False), *graph.named_buffers(remove_duplicate=False)]
        for name, tensor in stored:
            path = _joined(self.root, name)
            self.identities[path] = id(tensor)
            self._paths[id(tensor)].append(path)

    def paths_of(self, reader: Node) -> list[str]:
        """Every path of the tensor that this `get_attr` node reads."""
        return self._paths.get(id(attributes.fetch(self._graph, reader.target)), [])


def _calls_around(node: Node) -> Iterator[tuple[_Call, str]]:
    keys = tuple(node.meta.get("nn_module_stack") or ())
    for depth, (path, _) in enumerate(origins.exported_stack(node)):
        yield keys[: depth + 1], path


class _PathFinder:
    def __init__(self, graph: GraphModule, tensors: _Tensors) -> None:
        self._tensors = tensors
        self._read: dict[_Call, set[str]] = defaultdict(set)  # the paths of the tensors that each call reads
        self._exported: set[str] = set()
        for node in graph.graph.nodes:
            readers = [source for source in node.all_input_nodes if source.op == "get_attr"]
            read = [path for reader in readers for path in tensors.paths_of(reader)]
            for call, path in _calls_around(node):
                self._read[call].update(read)
                self._exported.add(path)
        self._known = {prefix for path in (*self._exported, *tensors.identities) for prefix in origins.prefixes(path)}
        self._found: dict[tuple[_Call, str], str] = {}

    def paths_around(self, node: Node) -> tuple[str, ...]:
        parent = _Paths("", "")
        paths = []
        for call, exported in _calls_around(node):
            if (call, exported) not in self._found:
                self._found[call, exported] = self._real_path(exported, parent, self._read[call])
            parent = _Paths(exported, self._found[call, exported])
            paths.append(parent.real)
        return tuple(paths)

    def _real_path(self, exported: str, parent: _Paths, read: set[str]) -> str:
        guesses = self._guesses(exported, parent)
        for guess in guesses:
            if any(origins.is_within(path, guess) for path in read):
                return guess
        pattern = _any_path_like(_below(exported, self._tensors.root))
        for path in sorted(read):
            if match := pattern.match(path):
                return match[0]
        return guesses[0]

    def _guesses(self, exported: str, parent: _Paths) -> list[str]:
        """The likeliest first."""
        if exported == self._tensors.root:
            return [exported]
        as_it_stands = self._without_slices(_THROUGH_A_METHOD.sub("", exported))
        from_the_parent = self._without_slices(_joined(parent.real, _below(exported, self._tensors.root)))
        if exported != parent.exported and origins.is_within(exported, parent.exported):
            rest = _THROUGH_A_METHOD.sub("", exported.removeprefix(parent.exported)).removeprefix(".")
            return [self._without_slices(_joined(parent.real, rest)), from_the_parent, as_it_stands]
        is_another_module = from_the_parent in self._exported or origins.is_within(as_it_stands, parent.real)
        if is_another_module and exported != parent.exported:
            return [as_it_stands, from_the_parent]
        return [from_the_parent, as_it_stands]

    def _without_slices(self, path: str) -> str:
        match = _SLICED_ITEM.search(path)
        if match is None:
            return path
        container, item = path[: match.start()], match[4] or ""
        # A slice of a Sequential keeps its keys, and one of a ModuleList counts from zero again.
        if item.isdigit() and f"{path[: match.start(4)]}0" in self._known:
            bounds = [None if bound == "None" else int(bound) for bound in match.groups()[:3]]
            positions = range(self._length(container, bounds[0]))[bounds[0] :: bounds[2]]
            item = str(positions.start + int(item) * positions.step)
        return self._without_slices(_joined(container, item) + path[match.end() :])

    def _length(self, container: str, start: int | None) -> int:
        """As far as the list's weights and calls show it."""
        items = [_below(path, container) for path in self._known if _parent(path) == container]
        last = max((int(item) for item in items if item.isdigit()), default=0)
        return max(last + 1, abs(start or 0))


def _any_path_like(exported: str) -> re.Pattern[str]:
    """Matches the start of a tensor's path, up to a module that ends like this one, with any item of a sliced list."""
    marked = _SLICED_ITEM.sub(lambda match: ".\0" if match[4] else "", exported)
    ending = "[^.]+".join(map(re.escape, marked.split("\0")))
    return re.compile(rf"(?:.*\.)?{ending}(?=\.)")


def _uncalled_names(graph: GraphModule, tensors: _Tensors) -> dict[str, list[str]]:
    """For the path of a module, its other paths, by which `forward` never calls it."""
    paths = {path for node in graph.graph.nodes for path in node.meta[marks.MODULES]}
    called = {prefix for path in paths for prefix in origins.prefixes(path)}
    if marks.SHARED_MODULES in graph.meta:
        groups = [[_joined(tensors.root, path) for path in group] for group in graph.meta[marks.SHARED_MODULES]]
    else:
        groups = _modules_with_the_same_tensors(tensors)
    found = {}
    for group in groups:
        uncalled = [path for path in group if path not in called]
        if uncalled:
            found.update(dict.fromkeys(called.intersection(group), uncalled))
    return found


def _modules_with_the_same_tensors(tensors: _Tensors) -> list[list[str]]:
    contents: dict[str, dict[str, int]] = defaultdict(dict)
    for path, identity in tensors.identities.items():
        for module in origins.prefixes(_parent(path)):
            contents[module][_below(path, module)] = identity
    groups = defaultdict(list)
    for module, content in contents.items():
        # torchao has replaced the weights that it folded a batch norm into, under only one of their paths.
        statistics = {name: identity for name, identity in content.items() if name.endswith("running_mean")}
        groups[frozenset((statistics or content).items())].append(module)
    return [group for group in groups.values() if len(group) > 1]
