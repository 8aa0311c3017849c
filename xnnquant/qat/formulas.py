"""Runs nodes of a graph in place of the model's code, where that code has no call for each thing to round."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node, map_arg

from xnnquant.annotation import modes
from xnnquant.annotation.rewrites import rewrite
from xnnquant.annotation.rewrites.regions import inline_regions
from xnnquant.capture.exporting import export_graph
from xnnquant.capture.signature import Signature, TensorInput
from xnnquant.capture.widening import OTHER_FLOATS, as_dtype
from xnnquant.config.selectors import Choice
from xnnquant.errors import ModelError
from xnnquant.graph import attributes, marks
from xnnquant.graph.layers import weight_of
from xnnquant.graph.nodes import inputs_among, is_tensor
from xnnquant.graph.running import last_reads, run_nodes
from xnnquant.graph.torch_private import pytree
from xnnquant.qat.calls import TorchCall
from xnnquant.qat.sites import Run, Site

Role = tuple[str, int | None]  # an operator, and which of the call's weights it has


class Formula:
    """A piece of a graph that runs on the tensors of the model that trains, wherever those are by now."""

    def __init__(
        self,
        module: GraphModule,
        results: Any,
        model: nn.Module | None = None,
        given: Mapping[Node, int] = {},
        sites: Mapping[Node, Site] = {},
        effects: Sequence[Node] = (),
    ) -> None:
        """`given` has the positions of the inputs. A tensor that the `model` has too is read there on each run."""
        needed, pending = set(), [*effects, *inputs_among(results)]
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                pending += [] if node in given else node.all_input_nodes
        graph, copies = Graph(), dict[Node, Node]()  # the nodes themselves would keep all the weights alive
        for node in sorted(needed):
            copies[node] = graph.placeholder(node.name) if node in given else graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
        self._results = graph.output(map_arg(results, copies.__getitem__)).args[0]
        self._inputs = {copy: given[node] for node, copy in copies.items() if node in given}
        self._calls = {copy: sites.get(node) for node, copy in copies.items() if copy.op == "call_function"}
        self._last_read = last_reads(list(graph.nodes))
        paths = {node: str(node.target) for node in graph.find_nodes(op="get_attr")}
        self._paths = {
            node: path for node, path in paths.items() if model is not None and attributes.exists(model, path)
        }
        self._own = {node: attributes.fetch(module, path) for node, path in paths.items() if node not in self._paths}

    def __call__(self, inputs: Sequence[Any], run: Run) -> Any:
        values = {node.name: inputs[position] for node, position in self._inputs.items()}
        values |= {node.name: attributes.fetch(run.model, path) for node, path in self._paths.items()}
        device = next((each.device for each in (*inputs, *values.values()) if isinstance(each, Tensor)), None)
        values |= {node.name: item.to(device) if isinstance(item, Tensor) else item for node, item in self._own.items()}

        def compute(node: Node, args: Any, kwargs: Any) -> Any:
            options = {**kwargs, "device": device} if "device" in kwargs else dict(kwargs)
            call = TorchCall(node.target, args, options)  # type: ignore[arg-type]
            site = self._calls[node]
            return site(call, run) if site else call()

        run_nodes(self._calls, values, compute, self._last_read)
        return map_arg(self._results, lambda node: values[node.name])

    def as_body(self, call: TorchCall, run: Run) -> Tensor:
        """For a `Site`, with the call's operands as its inputs."""
        return self(call.operands(), run).to(call.operands()[0].dtype)


def way_to(constant: Node) -> list[Node]:
    """The nodes that lead to a constant from the stored tensor that it is made of, each through its first input."""
    return [*way_to(constant.all_input_nodes[0]), constant] if constant.all_input_nodes else [constant]


def by_role(nodes: Iterable[Node]) -> dict[Role, list[Node]]:
    found, weights = defaultdict(list), dict[Node, int]()
    for node in nodes:
        if weight := weight_of(node):
            weight = way_to(weight)[0]
        found[str(node.target), weights.setdefault(weight, len(weights)) if weight else None].append(node)
    return found


class _OneCall(nn.Module):
    def __init__(self, call: TorchCall, constants: Collection[int]) -> None:
        """`constants` are the ids of the tensors that are weights."""
        super().__init__()
        leaves, self.structure = pytree.tree_flatten((call.args, call.kwargs))
        self.function, self.others = call.function, [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        tensors = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        self.inputs = [index for index, leaf in tensors.items() if id(leaf) not in constants]
        for index in tensors.keys() - set(self.inputs):
            self.register_parameter(f"leaf_{index}", nn.Parameter(tensors[index].detach().float(), requires_grad=False))

    def forward(self, *inputs: Tensor) -> Any:
        given = dict(zip(self.inputs, inputs, strict=True))
        leaves = [given.get(index, getattr(self, f"leaf_{index}", leaf)) for index, leaf in enumerate(self.others)]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return self.function(*args, **kwargs)


@dataclass
class Unrolled:
    """The body of a call whose operators depend on its sizes, as a recurrent layer's do. It exports each new size."""

    name: str
    choice: Choice
    constants: Collection[int]  # the positions of the operands that are
    sites: Mapping[Role, list[Site]]
    is_a_loop: bool = False  # in the program, whose body then stays float
    known: dict[str, tuple[Formula, Any] | None] = field(default_factory=dict)

    def __call__(self, call: TorchCall, run: Run) -> Any:
        leaves = pytree.tree_leaves((call.args, call.kwargs))
        key = repr([(leaf.shape, leaf.device) if isinstance(leaf, Tensor) else leaf for leaf in leaves])
        if key not in self.known:
            device = call.operands()[0].device.type
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(device, enabled=False):
                self.known[key] = self._spell_out(call, leaves)
        if found := self.known[key]:
            return pytree.tree_unflatten(list(found[0](leaves, run)), found[1])
        raise ModelError(
            f"This call of {self.name!r} would train in float and be deployed quantized, because it cannot be spelled "
            "out as it is in the program. Give it padded tensors, as the example inputs do, and no packed sequence. Or "
            "keep it in float with set_module_name(name, None)."
        )

    def _spell_out(self, call: TorchCall, leaves: list[Any]) -> tuple[Formula, Any] | None:
        operands = call.operands()
        constants = {id(operand) for position, operand in enumerate(operands) if position in self.constants}
        module = _OneCall(call, constants)
        inputs = tuple(leaves[index].detach().clone() for index in module.inputs)
        try:
            graph = export_graph(module, as_dtype(inputs, OTHER_FLOATS), {}, None)
        except ModelError:
            return None
        for node in graph.graph.nodes:
            node.meta[marks.CHOICE], node.meta[marks.COUNTERPART] = self.choice, 0
        rewrite(graph, trainable=True)
        computed = [node for node in graph.graph.nodes if node.op == "call_function" and not marks.is_constant(node)]
        found = by_role(node for node in computed if not (self.is_a_loop and marks.IN_A_STEP in node.meta))
        if any(weight is not None and (target, weight) not in found for target, weight in self.sites):
            return None
        sites = {
            node: site
            for role, own in self.sites.items()
            for node, site in zip(found.get(role, ()), itertools.cycle(own), strict=False)
        }
        given = dict(zip(graph.graph.find_nodes(op="placeholder"), module.inputs, strict=True))
        for node in graph.graph.find_nodes(op="get_attr"):
            if (index := str(node.target).removeprefix("leaf_")).isdigit():
                given[node] = int(index)
        results = graph.graph.output_node().args[0]
        return Formula(graph, results, given=given, sites=sites), Signature.of(graph).out_spec


class ExportedModel(nn.Module):
    """A model that came as a graph. It has that graph's tensors, and runs its nodes as another model runs its calls."""

    def __init__(self, graph: GraphModule) -> None:
        super().__init__()
        inline_regions(graph, trainable=True)
        for position, node in enumerate(graph.graph.nodes):
            if node.op == "call_function":
                node.meta[marks.COUNTERPART] = position
            elif node.op == "get_attr" and is_tensor(node):
                attributes.store(self, node.target, attributes.fetch(graph, node.target))
        vars(self)["_graph"] = graph  # not as a submodule, so that it stays out of the state_dict
        self._signature = Signature.of(graph)

    def as_graph(self) -> GraphModule:
        """With the tensors as they are now."""
        graph = attributes.copy_graph(vars(self)["_graph"])
        for node in filter(is_tensor, graph.graph.find_nodes(op="get_attr")):
            attributes.store(graph, node.target, attributes.fetch(self, node.target))
        return graph

    def as_formula(self, sites: dict[int, Site], *, frozen_norms: bool) -> Formula:
        """In the present mode."""
        graph = self.as_graph()
        if not self.training:
            modes.switch_to_eval(graph)
        elif frozen_norms:
            modes.freeze_norms(graph)
        calls = [node for node in graph.graph.nodes if node.op == "call_function"]
        given = {node: index for index, node in enumerate(graph.graph.find_nodes(op="placeholder"))}
        own = {node: site for node in calls if (site := sites.get(node.meta[marks.COUNTERPART]))}
        return Formula(graph, graph.graph.output_node().args[0], self, given, own, effects=calls)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        flat = self._signature.flatten(args, kwargs)
        for leaf, wanted in zip(flat, self._signature.inputs, strict=True):
            if isinstance(wanted, TensorInput) and isinstance(leaf, Tensor) and not wanted.admits(leaf):
                raise ModelError(
                    f"The input {wanted.name!r} is {leaf.dtype} {list(leaf.shape)}, and the program was exported for "
                    f"{wanted}. Give prepare_qat the nn.Module, which trains at any size."
                )
        outputs = self.xnnquant.owner.run_exported(flat)  # type: ignore[operator, union-attr]
        return pytree.tree_unflatten(pytree.tree_leaves(outputs), self._signature.out_spec)
