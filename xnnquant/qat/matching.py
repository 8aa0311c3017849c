"""Recognize the operators of the deployed graph in another trace of the same model.

Export bakes in the mode, the device and the shapes, so QAT traces the model once for each. What only
training runs, such as an auxiliary head, has no counterpart, and stays float.
"""

import itertools
import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node

from xnnquant.config.selectors import Choice, choice_of
from xnnquant.graph import marks, origins
from xnnquant.graph.layers import weight_of
from xnnquant.graph.nodes import operator_name
from xnnquant.planning.planner import layer_name


class _Clues(NamedTuple):
    place: tuple[str, str]  # the operator and its module, which counterparts always share
    frames: tuple[tuple[str, str], ...]  # the source lines that lead to it; each mode may have a line of its own
    layers: tuple[str | None, ...]  # for each input, the last layer that it depends on


# From the strictest to the loosest.
_TESTS: tuple[Callable[[_Clues], object], ...] = (
    lambda clues: clues,
    lambda clues: (clues.place, clues.frames),
    lambda clues: (clues.place, clues.layers),
    lambda clues: clues.place,
)


def _clues(module: GraphModule) -> dict[Node, _Clues]:
    callers = {(frame.filename, str(frame.lineno)) for frame in traceback.extract_stack()}  # they vary by trace
    latest: dict[Node, Node] = {}  # the last layer that a tensor depends on
    found = {}
    for node in module.graph.nodes:
        if node.op == "call_function":
            upstream = [latest.get(source) for source in node.all_input_nodes]
            if last := node if weight_of(node) else max(filter(None, upstream), default=None):
                latest[node] = last
            layers = tuple(layer_name(layer) if layer else None for layer in upstream)
            frames = re.findall(r'File "([^\n]*)", line (\d+)', node.meta.get("stack_trace") or "")
            place = operator_name(node.target), origins.module_path(node)
            found[node] = _Clues(place, tuple(frame for frame in frames if frame not in callers), layers)
    return found


@dataclass(frozen=True)
class Template:
    """The deployed graph's operators before any rewrite, and what the selectors chose for each."""

    clues: list[_Clues]
    choices: list[Choice]

    @staticmethod
    def of(module: GraphModule) -> "Template":
        """Also marks each node as its own counterpart."""
        clues = _clues(module)
        for position, node in enumerate(clues):
            node.meta[marks.COUNTERPART] = position, node.name
        return Template(list(clues.values()), list(map(choice_of, clues)))

    def recognize(self, module: GraphModule) -> None:
        """Give each node its counterpart's position and choice, so that the rewrites treat both alike."""
        wanted, found = dict(enumerate(self.clues)), _clues(module)
        # Operators that a test cannot tell apart pair up in order, at first only if both graphs have as many.
        # What is left then is a module that one mode calls more often, and those calls share their counterparts.
        for test, needs_as_many in (*((test, True) for test in _TESTS), *((test, False) for test in _TESTS[:-1])):
            positions = _grouped(wanted.items(), test)
            for key, nodes in _grouped(found.items(), test).items():
                if len(nodes) == len(positions[key]) or not needs_as_many:
                    for node, position in zip(nodes, itertools.cycle(positions[key]), strict=False):
                        node.meta[marks.COUNTERPART], node.meta[marks.CHOICE] = (
                            (position, node.name),
                            self.choices[position],
                        )
                        wanted.pop(position, None)
                        del found[node]


def _grouped(items: Iterable[tuple[Any, _Clues]], test: Callable[[_Clues], object]) -> dict[object, list[Any]]:
    groups = defaultdict(list)
    for item, clues in items:
        groups[test(clues)].append(item)
    return groups
