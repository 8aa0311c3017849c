"""XNNPACK's partitioner and serializer, without the work that a graph does not need, and with cached attention.

ExecuTorch traces a graph twice to find the operators that the delegate refuses, and then runs 18 passes on each
partition, most of which trace it again. Both are skipped here through its public extension points. Importing this
module imports ExecuTorch.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from graphlib import TopologicalSorter
from typing import Any

import torch
from executorch.backends.transforms.addmm_mm_to_linear import apply_addmm_mm_to_linear_transform
from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.backend.backend_details import BackendDetails
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_unbacked_symbols
from torch.fx.passes.infra.partitioner import Partition

from xnnquant.graph.nodes import aten, bound_of, inputs_among, is_tensor, rank, shape, tensor_inputs, value
from xnnquant.graph.torch_private import FakeTensorMode, new_variable_size
from xnnquant.runtime import executorch_private
from xnnquant.runtime.bodies import bodies_of_nodes
from xnnquant.runtime.half_casts import CastConfig, name_casts
from xnnquant.runtime.half_regions import write_half_regions
from xnnquant.runtime.pixel_pairs import pair_pixels
from xnnquant.runtime.serializing import serialize
from xnnquant.runtime.variable_slices import VariableSliceConfig, name_variable_slices

_NHWC = ("convolution", "upsample", "mean", "pool", ".max.", "prelu", "_to_", "batch_norm")
# A pass runs if one of its words is in the name of an operator of the partition. One that is not listed always runs.
_NEEDED_FOR = {
    "RewriteFp16SiluPass": ("float16",),
    "XNNPACKRemoveCloneOpsTransform": ("clone",),
    "DimOrderOpsRevertPass": ("dim_order",),
    "ConvertToUpsampleBilinear2d": ("index",),
    "ConvertToLinearPass": ("addmm", ".mm."),
    "PropagateCustomMetaPass": (),  # for tags of external constants, which only a user's own lowering sets
    "ConvertToSDPAPass": (),  # the partitioner gives the delegate no whole attention
    "ConstPropPass": (),  # the rewrites have folded the constants
    "FuseBatchNormPass": ("batch_norm",),
    "DecomposeBatchNorm": ("batch_norm",),
    "FuseActivationPass": ("relu", "hardtanh"),
    "DecomposeConcatenate": ("long cat",),
    "RemoveGetItemPass": (".max.", "max_pool"),
    "InsertPadQDQPass": ("pad",),
    "Conv1dUnsqueezePass": ("convolution 3",),
    "PReLUReshapePass": ("prelu",),
    "ChannelsLastTaggedReshapePass": (*_NHWC, "strided"),
    "RemoveRedundantCopyPass": (*_NHWC, "strided"),
}
_LONGEST_CAT = 5  # tensors that the delegate joins at once
_LEAVE_OLD_VALUES = "XNNPACKRemoveCloneOpsTransform", "InsertPadQDQPass"  # the other passes end with a trace


class LeanXnnpackBackend(BackendDetails):
    """Its delegates are XNNPACK's, and get that name back before the program is written."""

    @classmethod
    def copy_exported_program_for_preprocess(cls, edge_program: ExportedProgram, compile_specs: Any) -> ExportedProgram:
        """All partitions are copied before the first is serialized. A pass may replace a weight, but writes to none."""
        weights = [*edge_program.state_dict.values(), *edge_program.constants.values()]
        return copy.deepcopy(edge_program, {id(each): _alias(each) for each in weights if isinstance(each, Tensor)})

    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: list[CompileSpec]) -> Any:
        name_casts(edge_program)
        contents = " ".join({_describe(node) for node in edge_program.graph.nodes})

        def is_needed(name: str) -> bool:
            return any(word in contents for word in _NEEDED_FOR.get(name, [""]))

        transformed = executorch_private.run_xnnpack_passes(edge_program, is_needed)
        write_half_regions(transformed)
        pair_pixels(transformed)
        name_variable_slices(transformed)
        count = len(transformed.graph.nodes)
        apply_addmm_mm_to_linear_transform(transformed.graph)  # which also drops dead code, and views around a linear
        results = inputs_among(transformed.graph.output_node().args)
        for spec, result in zip(transformed.graph_signature.output_specs, results, strict=True):
            spec.arg.name = result.name
        if len(transformed.graph.nodes) != count or any(map(is_needed, _LEAVE_OLD_VALUES)):
            transformed = executorch_private.traced_again(transformed)
        return serialize(transformed)


def _alias(weight: Tensor) -> Tensor:
    """Another tensor with the same memory."""
    return nn.Parameter(weight.detach(), weight.requires_grad) if isinstance(weight, nn.Parameter) else weight.detach()


def _describe(node: Node) -> str:
    name = getattr(node.target, "__name__", "").removesuffix(".default")
    if not is_tensor(node):
        return f"{name}."
    if name == "aten.cat" and len(inputs_among(node.args)) > _LONGEST_CAT:
        name = f"{name}.long cat"
    is_strided = rank(node) == 4 and not value(node).is_contiguous()
    return f"{name}. {name} {rank(node)} {value(node).dtype} {'strided' * is_strided}"


class _ForBoundedSizes:
    """Lets an operator's config take a size that depends on the data, such as a cache's length, if it has a bound.

    ExecuTorch refuses all such sizes, though the delegate reshapes itself for each call. So the config is shown
    ordinary variable sizes in their place.
    """

    def check_constraints(self, node: Node, ep: ExportedProgram) -> bool:
        hidden = {source: value(source) for source in tensor_inputs(node) if _has_bounded_sizes_from_data(source)}
        try:
            for source, fake in hidden.items():
                source.meta["val"] = _with_ordinary_sizes(fake)
            return super().check_constraints(node, ep)  # type: ignore[misc]
        finally:
            for source, fake in hidden.items():
                source.meta["val"] = fake


def _has_bounded_sizes_from_data(tensor: Node) -> bool:
    return has_free_unbacked_symbols(value(tensor)) and all(map(bound_of, shape(tensor)))


def _with_ordinary_sizes(fake: torch.Tensor) -> torch.Tensor:
    mode = FakeTensorMode(shape_env=ShapeEnv())
    sizes = [size if isinstance(size, int) else new_variable_size(mode, bound_of(size)) for size in fake.shape]
    with mode:
        return torch.empty(sizes, dtype=fake.dtype)


_BY_TARGET = {config.target_name: config for config in (*ALL_PARTITIONER_CONFIGS, CastConfig, VariableSliceConfig)}
_CONFIGS = [type(config.__name__, (_ForBoundedSizes, config), {}) for config in _BY_TARGET.values()]


class LeanPartitioner(XnnpackPartitioner):
    """For one method. With `asks_each_call`, it decides call by call what to decompose, which costs a trace."""

    def __init__(self, asks_each_call: bool) -> None:
        super().__init__(_CONFIGS)
        self.delegation_spec = DelegationSpec(LeanXnnpackBackend.__name__, [])
        self._asks_each_call = asks_each_call
        self._kept: list[Any] | None = None

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], Callable[[Node], bool] | None]:
        """Where the delegate takes all calls of an operator or none, the list alone says what to keep."""
        wanted, is_taken = super().ops_to_not_decompose(ep)
        is_first = self._kept is None  # later calls see the same graph, further lowered
        if self._kept is None:
            verdicts = {(node.target, is_taken(node)) for node in ep.graph.nodes if node.target in wanted}
            refused = [target for target, verdict in verdicts if not verdict]
            self._asks_each_call |= any((target, True) in verdicts for target in refused)
            self._kept = [target for target in wanted if self._asks_each_call or target not in refused]
        if self._asks_each_call:
            return self._kept, is_taken
        # A size has nothing to decompose, but would cost the trace that does so. Afterwards it need not be delegated.
        kept = list(self._kept)
        if is_first:
            kept.append(aten.sym_size.int)
        return kept, None

    def partition(self, exported_program: ExportedProgram) -> Any:
        """XNNPACK's only adds a warning for callers of `to_backend`, who as a rule have decomposed too much."""
        return super(XnnpackPartitioner, self).partition(exported_program)

    def generate_partitions(self, ep: ExportedProgram) -> list[Partition]:
        """ExecuTorch merges greedily, and leaves partitions apart that have no other operator between them."""
        bodies = bodies_of_nodes(ep.graph)
        if bodies:  # which it would merge with each other, and with what runs beside them
            groups = self.get_matched_nodes_from_configs(ep)
            partitions = [Partition(index, nodes) for index, nodes in enumerate(groups)]
        else:
            partitions = super().generate_partitions(ep)
        places = {node: index for index, partition in enumerate(partitions) for node in partition.nodes}
        sources: dict[Node | int, list[Node | int]] = defaultdict(list)
        for node in ep.graph.nodes:
            unit = places.get(node, node)
            computed = (places.get(source, source) for source in node.all_input_nodes if source.op != "placeholder")
            sources[unit] += [source for source in computed if source != unit]
        turns: dict[Node | int, int] = {}  # how often the work has come back from outside a delegate
        merged: dict[tuple[int, Node | None], Partition] = {}
        for unit in TopologicalSorter(sources).static_order():
            is_inside = isinstance(unit, int)
            turns[unit] = max((turns[s] + (is_inside and isinstance(s, Node)) for s in sources[unit]), default=0)
            if isinstance(unit, int):
                nodes = partitions[unit].nodes
                body = next((bodies[node] for node in nodes if node in bodies), None)
                merged.setdefault((turns[unit], body), Partition(partitions[unit].id)).nodes.update(nodes)
        return list(merged.values())
