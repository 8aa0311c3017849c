"""`XNNPACKQuantizer`: the selectors, and the wiring of the steps that torchao calls."""

import copy
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import OperatorConfig, QuantizationConfig, Quantizer

from xnnquant.backend.lowering import LAYER_TAG
from xnnquant.config import recipes
from xnnquant.config.presets import get_symmetric_quantization_config
from xnnquant.config.schemes import read_config
from xnnquant.config.selectors import Name, Resolver, Selectors
from xnnquant.conversion import convert_fake_quants
from xnnquant.errors import ConfigError, ModelError, warn
from xnnquant.files import PathLike
from xnnquant.graph import marks
from xnnquant.graph.attributes import copy_graph, detach_state
from xnnquant.graph.layers import Layer
from xnnquant.graph.torch_private import OpOverload, OpOverloadPacket
from xnnquant.observers.distributed import StepReducer
from xnnquant.observers.fake_quant import ActivationFakeQuant, WeightFakeQuant
from xnnquant.planning import annotation, operators, planner
from xnnquant.planning.automatic import choose_automatically
from xnnquant.planning.decisions import Plan, decided_nodes
from xnnquant.rewrites import rewrite
from xnnquant.rewrites.movement import copy_permutes
from xnnquant.rewrites.regions import inline_regions
from xnnquant.training import modes
from xnnquant.training.norm_factor import weight_edge

_REWRITTEN_BY = "xnnquant.rewritten_by"  # keys of `GraphModule.meta`
_IS_BODY = "xnnquant.is_body"
_Quantizer = TypeVar("_Quantizer", bound="XNNPACKQuantizer")


class XNNPACKQuantizer(Quantizer):
    """Annotates an exported graph for ExecuTorch's XNNPACK delegate.

    The filter function can veto; otherwise module name beats module type beats operator type beats
    global, the innermost module wins within a kind, and None means float at every level.

    Args:
        strict: Raise an error for any layer that cannot have what its selector asks for.
    """

    def __init__(self, *, strict: bool = False) -> None:
        super().__init__()
        self.strict = strict
        self.global_config: QuantizationConfig | None = None
        self.operator_type_config: dict[Any, QuantizationConfig | None] = {}
        self.module_type_config: dict[Any, QuantizationConfig | None] = {}
        self.module_name_config: dict[Name, QuantizationConfig | None] = {}
        self.filter_fn: Callable[[Node], bool] | None = None
        self._is_automatic = False  # whether xnnquant chooses for the operators that no selector decides

    def set_global(self, quantization_config: QuantizationConfig | None) -> Self:
        """The config for every operator that no other selector matches."""
        self.global_config, self._is_automatic = _checked(quantization_config), False
        return self

    def set_operator_type(self, operator_type: Any, quantization_config: QuantizationConfig | None) -> Self:
        """Select an operator, given as an overload or a packet: `torch.ops.aten.linear`."""
        if not isinstance(operator_type, OpOverload | OpOverloadPacket):
            raise ConfigError(
                f"{operator_type!r} is not an operator. Pass one such as torch.ops.aten.linear.default, "
                "or use set_module_type for a module class."
            )
        return self._set(self.operator_type_config, operator_type, quantization_config)

    def set_module_type(self, module_type: Any, quantization_config: QuantizationConfig | None) -> Self:
        """Select every module of exactly this class, and all below it."""
        if not isinstance(module_type, type | str):
            raise ConfigError(f"{module_type!r} is not a class. Pass one such as torch.nn.Linear.")
        return self._set(self.module_type_config, module_type, quantization_config)

    def set_module_name(self, module_name: Name, quantization_config: QuantizationConfig | None) -> Self:
        """Select a module and all below it: by its path, a pattern with `*`, or a compiled regular expression."""
        if not isinstance(module_name, str | re.Pattern):
            raise ConfigError(f"{module_name!r} is not a name. Pass a path from named_modules(), such as 'blocks.0'.")
        return self._set(self.module_name_config, module_name, quantization_config)

    def set_filter_function(self, filter_fn: Callable[[Node], bool] | None) -> Self:
        """Keep in float each node of the exported graph for which `filter_fn` returns False."""
        if filter_fn is not None and not callable(filter_fn):
            raise ConfigError(f"{filter_fn!r} is not a function. Pass one that takes a node and returns a bool.")
        self.filter_fn = filter_fn
        return self

    def _set(self, configs: dict[Any, Any], key: Any, config: QuantizationConfig | None) -> Self:
        config = _checked(config)
        configs.pop(key, None)  # a repeated key counts as set last
        configs[key] = config
        return self

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        """Rewrite the graph, in place, into the forms that the delegate runs. Its float result stays the same."""
        if not model.meta.get(_IS_BODY):
            trainable = _trains(self, model)
            review_selectors([select(self, model, trainable=trainable)], must_match=self.strict)
            modes.drop_batch_counters(model)
            if not trainable:
                detach_state(model)
            rewrite(model, trainable=trainable)
            model.meta[_REWRITTEN_BY] = id(self)
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        """Decide each operator's precision, and mark the graph for torchao's observers."""
        if model.meta.get(_IS_BODY):
            return model
        was_shielded = modes.unshield_batch_norms(model)  # by an earlier quantizer of our kind
        if _REWRITTEN_BY not in model.meta:
            self.transform_for_annotation(model)
        elif model.meta[_REWRITTEN_BY] != id(self):  # composed with another of our kind, which came later
            select(self, model, trainable=_trains(self, model))
            model.meta[_REWRITTEN_BY] = id(self)
        decide(self, model, all_embeddings=False)
        apply_plan(model, annotation.place_fake_quants(model))
        if was_shielded:
            modes.shield_batch_norms(model)
        return model

    def validate(self, model: GraphModule) -> None:
        """Nothing is left to check: `annotate` marks only what the delegate runs."""

    def explain(self, graph: GraphModule | ExportedProgram) -> Plan:
        """What `prepare_pt2e` would do to each layer of an exported graph, and why. It changes nothing.

        The plan prints as a table, and yields rows with `name`, `operator`, `precision`, `selector` and `reason`.
        """
        module = self.transform_for_annotation(editable_copy(graph))
        planner.plan(module, all_embeddings=False)
        return Plan.of(module)

    def save_recipe(self, path: PathLike) -> None:
        """Write the selectors as a YAML file, or as JSON if `path` ends in `.json`."""
        recipes.write_recipe(path, selectors_of(self), self.strict)

    @classmethod
    def from_recipe(cls, path: PathLike) -> Self:
        """Read a recipe. Nothing that the file names is imported or run."""
        return from_selectors(cls, *recipes.read_recipe(path))

    @classmethod
    def get_supported_quantization_configs(cls) -> list[QuantizationConfig]:
        return [
            get_symmetric_quantization_config(is_per_channel, is_qat, is_dynamic)
            for is_dynamic in (False, True)
            for is_per_channel in (False, True)
            for is_qat in (False, True)
        ]

    @classmethod
    def get_supported_operator_for_quantization_config(
        cls, quantization_config: QuantizationConfig | None
    ) -> list[list[Callable[..., Any]]]:
        """The operator patterns that a config quantizes; for None, those that any config does."""
        try:
            return operators.spellings(quantization_config is not None and read_config(quantization_config).is_dynamic)
        except ConfigError:
            return []

    @classmethod
    def get_supported_operators(cls) -> list[OperatorConfig]:
        configs = cls.get_supported_quantization_configs()
        return [OperatorConfig(each, cls.get_supported_operator_for_quantization_config(each)) for each in configs]


def _checked(config: QuantizationConfig | None) -> QuantizationConfig | None:
    if config is None:
        return None
    if read_config(config).is_narrowed:
        warn(
            "The activation range is narrower than -128..127, and XNNPACK does not clamp to it: beyond the "
            "calibrated range, the program's results will differ from the converted graph's."
        )
    if config.bias is not None and not getattr(config.bias, "dtype", config.weight.dtype).is_floating_point:
        warn("The config's bias spec is ignored: lowering makes the int32 bias itself, and needs it in float.")
    return config


def _trains(quantizer: XNNPACKQuantizer, module: GraphModule) -> bool:
    has_training_norm = any("batch_norm" in str(node.target) for node in modes.training_nodes(module))
    return has_training_norm or any(config.is_qat for config in selectors_of(quantizer).configs())


def selectors_of(quantizer: XNNPACKQuantizer) -> Selectors:
    keyed = quantizer.operator_type_config, quantizer.module_type_config, quantizer.module_name_config
    return Selectors(quantizer.global_config, *keyed, quantizer.filter_fn, quantizer._is_automatic)


def from_selectors(kind: type[_Quantizer], selectors: Selectors, strict: bool = False) -> _Quantizer:
    quantizer = kind(strict=strict).set_global(selectors.global_config)
    quantizer.operator_type_config = dict(selectors.operator_types)
    quantizer.module_type_config = dict(selectors.module_types)
    quantizer.module_name_config = dict(selectors.module_names)
    quantizer._is_automatic = selectors.is_automatic
    return quantizer


def automatic_quantizer() -> XNNPACKQuantizer:
    return from_selectors(XNNPACKQuantizer, Selectors(is_automatic=True))


def snapshot(quantizer: XNNPACKQuantizer) -> XNNPACKQuantizer:
    """A copy that later `set_*` calls on either one leave alone."""
    duplicate = copy.copy(quantizer)
    for name in ("operator_type_config", "module_type_config", "module_name_config"):
        setattr(duplicate, name, dict(getattr(quantizer, name)))
    return duplicate


def editable_copy(graph: GraphModule | ExportedProgram) -> GraphModule:
    module = graph.module() if isinstance(graph, ExportedProgram) else graph
    if not isinstance(module, GraphModule) or not any("val" in node.meta for node in module.graph.nodes):
        raise ModelError(
            f"Expected an exported graph, and got a {type(graph).__name__}. "
            "Pass torch.export.export(model, example_inputs).module()."
        )
    return copy_graph(module)


def select(quantizer: XNNPACKQuantizer, module: GraphModule, *, trainable: bool, has_data: bool = True) -> Resolver:
    """Give each node its `Choice`. This comes before the rewrites, so that a filter sees the exported nodes."""
    inline_regions(module, trainable=trainable)
    marks.mark_constants(module)
    selectors = selectors_of(quantizer)
    resolver = Resolver(selectors)
    for node in module.graph.nodes:
        if node.op == "call_function":
            node.meta.setdefault(marks.OPERATOR, node.target)
            node.meta[marks.CHOICE] = resolver.choose(node)
    for body in module.children():
        if isinstance(body, GraphModule):  # torchao calls the quantizer on the bodies of loops too
            body.meta[_IS_BODY] = True
    if selectors.is_automatic:
        choose_automatically(module, has_data=has_data)
    return resolver


def review_selectors(resolvers: Sequence[Resolver], *, must_match: bool) -> None:
    """Tell the user of selectors that matched in none of these graphs, or that stock would rank otherwise."""
    first, *others = (resolver.unmatched() for resolver in resolvers)
    unmatched = [message for label, message in first.items() if all(label in other for other in others)]
    if unmatched and must_match:
        raise ConfigError("\n".join(unmatched))
    for message in unmatched + [each for resolver in resolvers for each in resolver.differences_from_stock()]:
        warn(message)


def decide(quantizer: XNNPACKQuantizer, module: GraphModule, *, all_embeddings: bool) -> None:
    planner.plan(module, all_embeddings=all_embeddings)
    fallbacks = [decision for _, decision in decided_nodes(module) if decision.is_fallback]
    if quantizer.strict and fallbacks:
        lines = [f"  {each.name} ({each.selector}) would be {each.precision}: {each.reason}" for each in fallbacks]
        advice = "Give each a config that it can have, or None, or drop strict=True to accept these."
        raise ConfigError("\n".join(["These layers cannot have what their selectors ask for:", *lines, advice]))


def apply_plan(
    module: GraphModule, placement: annotation.Placement, *, check_ranges: bool = True, is_plugin: bool = True
) -> None:
    if not placement.fake_quants():  # so no conversion will follow
        copy_permutes(module)
        module.recompile()
        return
    for (source, reader), fake_quant in list(placement.edges.items()):
        if isinstance(fake_quant, WeightFakeQuant) and (layer := Layer.of(reader)):
            del placement.edges[source, reader]
            placement.edges[weight_edge(module, layer, fake_quant)] = fake_quant
    modes.shield_batch_norms(module)
    for node, decision in decided_nodes(module):
        node.meta["custom"] = {**node.meta.get("custom", {}), LAYER_TAG: decision.name}
    if trained := [
        fake_quant
        for fake_quant in placement.fake_quants()
        if isinstance(fake_quant, ActivationFakeQuant) and fake_quant.trains
    ]:
        name = f"range_reducer_{sum(isinstance(child, StepReducer) for child in module.children())}"
        module.add_module(name, StepReducer(trained))
        with module.graph.inserting_before(module.graph.output_node()):
            module.graph.call_module(name)
    annotation.annotate(
        placement, functools.partial(convert_fake_quants, check_ranges=check_ranges, is_plugin=is_plugin)
    )
    module.recompile()
