"""A model that was exported before it came to `prepare_qat`, and so has a graph in place of code."""

from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule

from xnnquant.capture.signature import Signature, TensorInput
from xnnquant.errors import ModelError
from xnnquant.graph import attributes, marks
from xnnquant.graph.nodes import is_tensor
from xnnquant.graph.torch_private import pytree
from xnnquant.qat.formulas import Formula
from xnnquant.qat.sites import Site
from xnnquant.rewrites.regions import inline_regions
from xnnquant.training import modes


class ExportedModel(nn.Module):
    """Has the graph's tensors under their own names, and runs its nodes as a model runs its calls."""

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
        return Formula(
            graph,
            graph.graph.output_node().args[0],
            given={node: index for index, node in enumerate(graph.graph.find_nodes(op="placeholder"))},
            sites={node: site for node in calls if (site := sites.get(node.meta[marks.COUNTERPART]))},
            model=self,
            effects=calls,
        )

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
