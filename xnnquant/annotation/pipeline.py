"""The order of the work on a graph: select, rewrite, decide, annotate, observe, convert.

The steps are the same in both flows, and the quantizer's hooks hand a graph to the flow that has called them. In the
own flow, xnnquant calls `plan`, `observe` and `convert`, and those call the hooks. In the plugin flow torchao calls
them: see `engine/plugin.py`.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar

import torch
from torch.fx import GraphModule
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

from xnnquant.annotation import modes
from xnnquant.annotation.conversion import convert_fake_quants, convert_float_graph
from xnnquant.annotation.conversion.constant_operands import store_quantized_constants
from xnnquant.annotation.conversion.half_attention import steady_half_attention
from xnnquant.annotation.norm_factor import weight_edge
from xnnquant.annotation.observers.distributed import StepReducer
from xnnquant.annotation.observers.fake_quant import ActivationFakeQuant, WeightFakeQuant, fake_quants_of
from xnnquant.annotation.planning import annotation, planner
from xnnquant.annotation.planning.annotation import Placement
from xnnquant.annotation.planning.automatic import choose_automatically, make_lone_patch_convs_dynamic
from xnnquant.annotation.planning.decisions import decided_nodes
from xnnquant.annotation.planning.prequantized import keep_given_grids
from xnnquant.annotation.planning.rows import select_rows
from xnnquant.annotation.rewrites import open_control_flow, rewrite
from xnnquant.annotation.rewrites.regions import inline_regions
from xnnquant.config.selectors import Resolver
from xnnquant.config.settings import Settings
from xnnquant.errors import ConfigError, warn
from xnnquant.graph import attributes, marks
from xnnquant.graph.call_names import mark_calls
from xnnquant.graph.editing import is_annotated
from xnnquant.graph.layers import Layer
from xnnquant.graph.module_paths import mark_module_paths
from xnnquant.graph.torch_private import release_graphs
from xnnquant.graph.tracing import same_random_numbers
from xnnquant.runtime.kernel_check import require_kernels
from xnnquant.runtime.lowering import LAYER_TAG

# A key of `GraphModule.meta`. It marks the body of a loop or a branch, on which torchao calls the quantizer too.
IS_BODY = "xnnquant.is_body"

GraphEdit = Callable[[GraphModule], None]

_running_flow: "ContextVar[OwnFlow | None]" = ContextVar("xnnquant.own_flow", default=None)


def plan(
    settings: Settings,
    graphs: Collection[GraphModule],
    *,
    trainable: bool = False,
    has_data: bool = True,
    reviews: bool = True,
    before_rewrites: GraphEdit | None = None,
) -> None:
    """Take the graphs of one program from export to a `Decision` for each operator, in place.

    With `reviews`, selectors that match nothing and calls that cannot run are refused.
    """
    marks.mark_methods(graphs)
    resolvers = []
    for graph in graphs:
        flow = OwnFlow(settings, graph, trainable=trainable, has_data=has_data, before_rewrites=before_rewrites)
        resolvers.append(flow.call_transform_hook())
    if reviews:
        review_selectors(resolvers, must_match=True)
        for graph in graphs:
            require_kernels(graph)
    for graph in graphs:
        decide(settings, graph)


def observe(settings: Settings, graph: GraphModule, placement: Placement | None = None) -> GraphModule:
    """A planned graph with its fake quantizers in place, which QAT brings as a `placement`. `graph` is used up."""
    if placement:
        annotate(graph, placement, _convert_for_our_lowering)
        return insert_observers(graph)
    OwnFlow(settings, graph).call_annotation_hooks()
    return insert_observers(graph, settings.quantizer)


@torch.no_grad()
def convert(observed: GraphModule) -> GraphModule:
    """The graph with quantize and dequantize operators. `observed` is used up."""
    if not fake_quants_of(observed):  # so torchao will not call our conversion
        convert_float_graph(observed, user_lowers=False)
    with same_random_numbers():
        converted = _taken_back(convert_pt2e(observed, fold_quantize=False))
    store_quantized_constants(converted)
    steady_half_attention(converted)
    # As buffers, since lowering refuses state that a gradient reaches, and as copies, since the prepared model goes on.
    for path in dict.fromkeys(node.target for node in converted.graph.find_nodes(op="get_attr")):
        tensor = attributes.fetch(converted, path)
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            attributes.store(converted, path, tensor.detach().clone())
    return converted


class OwnFlow(Quantizer):
    """Calls the hooks of the user's quantizer on one graph, and is what `XNNPACKQuantizer`'s hooks then hand it to.

    So in a subclass, our work comes where it calls `super()`. Where there is no quantizer, this stands in for one.
    """

    def __init__(
        self,
        settings: Settings,
        graph: GraphModule,
        *,
        trainable: bool = False,
        has_data: bool = True,
        before_rewrites: GraphEdit | None = None,
    ) -> None:
        self._settings = settings
        self._graph = graph
        self._trainable = trainable
        self._has_data = has_data
        self._before_rewrites = before_rewrites
        # QAT rounds the model's own calls, which would not follow a subclass's changes to the graph.
        self._quantizer = self if settings.quantizer is None or trainable else settings.quantizer
        self._resolver: Resolver | None = None  # once the graph is transformed
        self._planned_outline: list[object] | None = None  # while the annotation hooks run, until ours has

    @staticmethod
    def running_on(graph: GraphModule) -> "OwnFlow | None":
        """The flow that is calling a hook on this graph. None if the caller is torchao, or the user."""
        flow = _running_flow.get()
        return flow if flow and flow._graph is graph else None

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        token = _running_flow.set(self)
        try:
            yield
        finally:
            _running_flow.reset(token)

    def call_transform_hook(self) -> Resolver:
        with self._running():
            transformed = self._quantizer.transform_for_annotation(self._graph)
        if transformed is not self._graph:
            warn(
                f"{type(self._quantizer).__name__}.transform_for_annotation returns another module, which this flow "
                "does not use. Edit the graph in place, and return it."
            )
        resolver = self._select_and_rewrite_once()  # a subclass may not have called `super()`
        marks.mark_constants(self._graph)
        self._graph.recompile()
        return resolver

    def call_annotation_hooks(self) -> None:
        self._planned_outline = _outline(self._graph)
        with self._running():
            self._quantizer.annotate(self._graph)
            if self._planned_outline is not None:  # a subclass has not called `super()`
                _forget_decisions(self._graph)
            self._quantizer.validate(self._graph)

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        is_planned = any(decided_nodes(model))  # a subclass's `annotate` may call this too
        if not is_planned:
            self._select_and_rewrite_once()
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        if self._planned_outline is None:
            return model
        if _outline(model) != self._planned_outline:  # a subclass has edited the graph, or annotated some of it
            _forget_decisions(model)
            decide(self._settings, model)
        self._planned_outline = None
        annotate(model, annotation.place_fake_quants(model, train_all=False), _convert_for_our_lowering)
        return model

    def validate(self, model: GraphModule) -> None:
        pass

    def _select_and_rewrite_once(self) -> Resolver:
        if self._resolver is None:
            self._resolver = select(self._settings, self._graph, trainable=self._trainable, has_data=self._has_data)
            if self._before_rewrites:
                self._before_rewrites(self._graph)
            rewrite(self._graph, trainable=self._trainable)
            select_rows(self._graph, self._resolver)
        return self._resolver


def _outline(graph: GraphModule) -> list[object]:
    """What changes if a node is added, edited or annotated."""
    return [(node, node.target, node.args, node.kwargs, is_annotated(node)) for node in graph.graph.nodes]


def _forget_decisions(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        node.meta.pop(marks.DECISION, None)


def select(settings: Settings, graph: GraphModule, *, trainable: bool, has_data: bool = True) -> Resolver:
    """Give each node its `Choice`. It comes first, so a filter sees exported nodes, and a rewrite knows its aim."""
    inline_regions(graph, trainable=trainable)
    marks.mark_constants(graph)
    if not trainable:
        open_control_flow(graph)
    if marks.UNCALLED_NAMES not in graph.meta and not graph.meta.get(marks.EXPORTED_NAMES):
        mark_module_paths(graph)
        mark_calls(graph)
    resolver = Resolver(settings.selectors, graph)
    for node in graph.graph.nodes:
        if node.op == "call_function":
            node.meta.setdefault(marks.OPERATOR, node.target)
            choice = resolver.choose(node)
            is_taken = is_annotated(node) and marks.CHOICE in node.meta  # by an earlier quantizer of our kind
            if not is_taken:
                node.meta[marks.CHOICE] = choice
    for body in attributes.bodies(graph):
        body.meta[IS_BODY] = True
    if settings.selectors.is_automatic:
        choose_automatically(graph, has_data=has_data)
        make_lone_patch_convs_dynamic(graph)
    keep_given_grids(graph)
    return resolver


def review_selectors(resolvers: Sequence[Resolver], *, must_match: bool) -> None:
    """Tell the user of selectors that matched in none of the graphs, or that stock would rank otherwise."""
    first, *others = (resolver.unmatched() for resolver in resolvers)
    unmatched = [message for label, message in first.items() if all(label in other for other in others)]
    if unmatched and must_match:
        raise ConfigError("\n".join(unmatched))
    for message in unmatched:
        warn(message)
    for resolver in resolvers:
        for message in resolver.differences_from_stock():
            warn(message)


def decide(settings: Settings, graph: GraphModule, *, all_embeddings: bool = True) -> None:
    """Give each operator its `Decision`. Without `all_embeddings`, one is quantized only if a selector names it."""
    planner.plan(graph, all_embeddings=all_embeddings)
    fallbacks = [decision for _, decision in decided_nodes(graph) if decision.is_fallback]
    if settings.strict and fallbacks:
        lines = [f"  {each.name} ({each.selector}) would be {each.precision}: {each.reason}" for each in fallbacks]
        advice = "Give each a config that it can have, or None, or drop strict=True to accept these."
        raise ConfigError("\n".join(["These layers cannot have what their selectors ask for:", *lines, advice]))


def annotate(graph: GraphModule, placement: Placement, converter: GraphEdit) -> None:
    """Mark the graph so that torchao inserts the `placement`'s fake quantizers, and later calls the `converter`."""
    for node, decision in decided_nodes(graph):
        node.meta["custom"] = {**node.meta.get("custom", {}), LAYER_TAG: decision.name}
    if not placement.fake_quants():
        if graph.meta.get(marks.USER_LOWERS):  # torchao will call no later hook
            convert_float_graph(graph, user_lowers=True)
            modes.shield_modes(graph)  # or prepare_qat_pt2e would have each batch norm train
        graph.recompile()
        return
    _move_to_weight_edges(graph, placement)
    modes.shield_modes(graph)
    _reduce_ranges_across_ranks(graph, placement)
    annotation.annotate(placement, converter)
    graph.recompile()


def _move_to_weight_edges(graph: GraphModule, placement: Placement) -> None:
    """Where a batch norm keeps training, a layer's weight is rounded with the norm's factor in it."""
    for (source, reader), fake_quant in list(placement.edges.items()):
        if not isinstance(fake_quant, WeightFakeQuant):
            continue
        layer = Layer.of(reader)
        if layer:
            del placement.edges[source, reader]
            placement.edges[weight_edge(graph, layer, fake_quant)] = fake_quant


def _reduce_ranges_across_ranks(graph: GraphModule, placement: Placement) -> None:
    trained = [each for each in placement.fake_quants() if isinstance(each, ActivationFakeQuant) and each.trains]
    if not trained:
        return
    earlier_reducers = sum(isinstance(child, StepReducer) for child in graph.children())
    name = f"range_reducer_{earlier_reducers}"
    graph.add_module(name, StepReducer(trained))
    with graph.graph.inserting_before(graph.graph.output_node()):
        graph.graph.call_module(name)


def _convert_for_our_lowering(observed: GraphModule) -> None:
    convert_fake_quants(observed, user_lowers=False)


def insert_observers(annotated: GraphModule, quantizer: Quantizer | None = None) -> GraphModule:
    """torchao's `prepare_pt2e`, which calls only the last hook of the `quantizer`: `prepare_obs_or_fq_callback`."""
    with same_random_numbers():
        return _taken_back(prepare_pt2e(annotated, _AlreadyAnnotated(quantizer)))


class _AlreadyAnnotated(Quantizer):
    def __init__(self, quantizer: Quantizer | None) -> None:
        if quantizer is not None:
            self.prepare_obs_or_fq_callback = quantizer.prepare_obs_or_fq_callback

    def annotate(self, model: GraphModule) -> GraphModule:
        return model

    def validate(self, model: GraphModule) -> None:
        pass


def _taken_back(graph: GraphModule) -> GraphModule:
    """torchao keeps each graph that it has seen, and gives it and its loops a train() and an eval() that only raise."""
    release_graphs()
    for module in graph.modules():
        vars(module).pop("train", None)
        vars(module).pop("eval", None)
    return graph
