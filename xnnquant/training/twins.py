"""Recognize the operators of the deployed graph in another trace of the same model.

Export bakes in the mode, the device and the shapes, so QAT traces the model once for each. What only
training runs, such as an auxiliary head, has no twin, and stays float.
"""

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


class _Clues(NamedTuple):
    place: tuple[str, str]  # the operator and its module, which twins always share
    frames: tuple[tuple[str, str], ...]  # the source lines that lead to it; each mode may have a line of its own
    layers: tuple[str | None, ...]  # for each input, the nearest weight upstream


# From the strictest to the loosest.
_TESTS: tuple[Callable[[_Clues], object], ...] = (
    lambda clues: clues,
    lambda clues: (clues.place, clues.frames),
    lambda clues: (clues.place, clues.layers),
    lambda clues: clues.place,
)


def _clues(module: GraphModule) -> dict[Node, _Clues]:
    callers = {(frame.filename, str(frame.lineno)) for frame in traceback.extract_stack()}  # they vary by trace
    nearest: dict[Node, str | None] = {}
    found = {}
    for node in module.graph.nodes:
        if node.op == "call_function":
            layers, weight = tuple(map(nearest.get, node.all_input_nodes)), weight_of(node)
            nearest[node] = origins.parameter_path(weight) if weight else next(filter(None, layers), None)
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
        """Also marks each node as its own twin."""
        clues = _clues(module)
        for position, node in enumerate(clues):
            node.meta[marks.TWIN] = position
        return Template(list(clues.values()), list(map(choice_of, clues)))

    def recognize(self, module: GraphModule) -> None:
        """Give each node its twin's position and choice, so that the rewrites treat both alike."""
        wanted, found = dict(enumerate(self.clues)), _clues(module)
        # Operators that a test cannot tell apart pair up in order, but only if both graphs have as many.
        # What is left at the end may be a loop that runs more often in one mode.
        for test, needs_as_many in (*((test, True) for test in _TESTS), (_TESTS[0], False)):
            positions = _grouped(wanted.items(), test)
            for key, nodes in _grouped(found.items(), test).items():
                if len(nodes) == len(positions[key]) or not needs_as_many:
                    for node, position in zip(nodes, positions[key], strict=False):
                        node.meta[marks.TWIN], node.meta[marks.CHOICE] = position, self.choices[position]
                        del wanted[position], found[node]


def _grouped(items: Iterable[tuple[Any, _Clues]], test: Callable[[_Clues], object]) -> dict[object, list[Any]]:
    groups = defaultdict(list)
    for item, clues in items:
        groups[test(clues)].append(item)
    return groups
