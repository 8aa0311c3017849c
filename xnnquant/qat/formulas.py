"""A piece of a graph that runs on the tensors of the model that trains, wherever those are by now."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from xnnquant.graph import attributes
from xnnquant.graph.nodes import inputs_among
from xnnquant.qat.calls import Call
from xnnquant.qat.sites import Body, Run, Site


@dataclass(frozen=True)
class _Slot:
    index: int


@dataclass
class _Term:
    call: Call  # with a `_Slot` for each value
    site: Site | None
    last_reads: list[int] = field(default_factory=list)


class Formula:
    def __init__(
        self,
        module: GraphModule,
        results: Any,
        *,
        given: Mapping[Node, int] | None = None,
        sites: Mapping[Node, Site] | None = None,
        model: nn.Module | None = None,
        effects: Sequence[Node] = (),
    ) -> None:
        """`given` has the positions of the inputs. A tensor that the `model` has too is read there on each run."""
        given = given or {}
        nodes = _needed([*effects, *inputs_among(results)], given)
        slots: dict[Node, Any] = {node: _Slot(index) for index, node in enumerate(nodes)}
        self._inputs = {slots[node].index: given[node] for node in nodes if node in given}
        self._paths: dict[int, str] = {}
        self._own: dict[int, Any] = {}
        self._terms: dict[int, _Term] = {}
        last_readers: dict[Node, _Term] = {}
        for index, node in enumerate(nodes):
            if node.op == "get_attr" and node not in given:
                if model is not None and attributes.exists(model, path := str(node.target)):
                    self._paths[index] = path
                else:
                    self._own[index] = attributes.fetch(module, node.target)
            elif node not in given:
                args, kwargs = map_arg((node.args, node.kwargs), slots.__getitem__)
                self._terms[index] = _Term(Call(node.target, args, kwargs), (sites or {}).get(node))  # type: ignore[arg-type]
                last_readers.update(dict.fromkeys(node.all_input_nodes, self._terms[index]))
        for node in last_readers.keys() - set(inputs_among(results)):
            last_readers[node].last_reads.append(slots[node].index)
        self._results = map_arg(results, slots.__getitem__)

    def __call__(self, inputs: Sequence[Any], run: Run) -> Any:
        values = {index: inputs[position] for index, position in self._inputs.items()}
        values |= {index: attributes.fetch(run.model, path) for index, path in self._paths.items()}
        device = next((each.device for each in (*inputs, *values.values()) if isinstance(each, Tensor)), None)
        values |= {index: item.to(device) if isinstance(item, Tensor) else item for index, item in self._own.items()}

        def read(item: Any) -> Any:
            return values[item.index] if isinstance(item, _Slot) else item

        for index, term in self._terms.items():
            args, kwargs = map_aggregate((term.call.args, term.call.kwargs), read)
            call = Call(term.call.function, args, {**kwargs, "device": device} if "device" in kwargs else dict(kwargs))
            values[index] = term.site(call, run) if term.site else call()
            for done in term.last_reads:
                del values[done]
        return map_aggregate(self._results, read)

    def as_body(self) -> Body:
        """For a `Site`, with the call's operands as its inputs."""
        return lambda call, run: self(call.operands(), run).to(call.operands()[0].dtype)


def _needed(results: Sequence[Node], given: Mapping[Node, int]) -> list[Node]:
    found, pending = set(), list(results)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [] if node in given else node.all_input_nodes
    return sorted(found)
