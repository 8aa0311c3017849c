"""`XNNPACKQuantizer`: the selectors, which say what to quantize, and the hooks through which torchao has it done.

    transform_for_annotation   select    each operator gets its selector's config       config/selectors.py
                               rewrite   into the forms that the delegate runs          annotation/rewrites/
    annotate                   decide    what the delegate can do of that, or why not   annotation/planning/
                               annotate  mark each tensor for a fake quantizer          annotation/observers/
    torchao's convert_pt2e     convert   write quantize and dequantize operators        annotation/conversion/

In the plugin flow torchao calls the hooks. In the own flow a function of xnnquant's does, such as `quantize`.
"""

import copy
import re
from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import OperatorConfig, QuantizationConfig, Quantizer

from xnnquant.annotation.pipeline import OwnFlow
from xnnquant.annotation.planning import operators
from xnnquant.annotation.planning.decisions import Plan
from xnnquant.config import recipes
from xnnquant.config.precisions import PHONE, Processor, checked_target
from xnnquant.config.presets import get_symmetric_quantization_config
from xnnquant.config.recovery import Recovery, checked_recovery
from xnnquant.config.schemes import read_config
from xnnquant.config.selectors import Config, Name, Selectors
from xnnquant.config.settings import Settings
from xnnquant.engine.plugin import PluginFlow
from xnnquant.errors import ConfigError, ModelError, warn
from xnnquant.files import PathLike
from xnnquant.graph.attributes import copy_graph
from xnnquant.graph.torch_private import OpOverload, OpOverloadPacket
from xnnquant.graph.tracing import exclusively

_Quantizer = TypeVar("_Quantizer", bound="XNNPACKQuantizer")


class XNNPACKQuantizer(Quantizer):
    """Annotates an exported graph for ExecuTorch's XNNPACK delegate.

    The filter function can veto; otherwise module name beats module type beats operator type beats
    global, the innermost module wins within a kind, and None means float at every level. A config may also be
    `torch.float16`.

    Args:
        strict: Raise an error for any layer that cannot have what its selector asks for.
        recovery: Switches for the accuracy techniques. By default each stays where the calibration data shows a gain.
    """

    recovery: Recovery | None = None  # for a quantizer that was pickled without one
    target: Processor = PHONE

    def __init__(self, *, strict: bool = False, recovery: Recovery | None = None) -> None:
        super().__init__()
        self.strict = strict
        self.recovery = checked_recovery(recovery)
        self.global_config: Config = None
        self.operator_type_config: dict[Any, Config] = {}
        self.module_type_config: dict[Any, Config] = {}
        self.module_name_config: dict[Name, Config] = {}
        self.filter_fn: Callable[[Node], bool] | None = None
        self._is_automatic = False  # whether xnnquant chooses for the operators that no selector decides

    @classmethod
    def automatic(cls, *, strict: bool = False, recovery: Recovery | None = None, target: Processor = PHONE) -> Self:
        """A quantizer with `quantize`'s own choices, to which selectors make exceptions. It works in both flows.

        In a `prepare_pt2e` script it chooses during `convert_pt2e`, among what ExecuTorch's own partitioner can lower.

        Args:
            target: "phone" or "x86": whose time its choices save.
        """
        quantizer = cls(strict=strict, recovery=recovery)
        quantizer.target = checked_target(target)
        quantizer._is_automatic = True
        return quantizer

    def set_global(self, quantization_config: Config) -> Self:
        """The config for every operator that no other selector matches."""
        self.global_config = _checked(quantization_config)
        self._is_automatic = False
        return self

    def set_operator_type(self, operator_type: Any, quantization_config: Config) -> Self:
        """Select an operator, given as an overload or a packet: `torch.ops.aten.linear`."""
        if not isinstance(operator_type, OpOverload | OpOverloadPacket):
            raise ConfigError(
                f"{operator_type!r} is not an operator. Pass one such as torch.ops.aten.linear.default, "
                "or use set_module_type for a module class."
            )
        return self._set(self.operator_type_config, operator_type, quantization_config)

    def set_module_type(self, module_type: Any, quantization_config: Config) -> Self:
        """Select every module of exactly this class, and all below it."""
        if not isinstance(module_type, type | str):
            raise ConfigError(f"{module_type!r} is not a class. Pass one such as torch.nn.Linear.")
        return self._set(self.module_type_config, module_type, quantization_config)

    def set_module_name(self, module_name: Name, quantization_config: Config) -> Self:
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

    def _set(self, configs: dict[Any, Any], key: Any, config: Config) -> Self:
        config = _checked(config)
        configs.pop(key, None)  # a repeated key counts as set last
        configs[key] = config
        return self

    @exclusively
    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        """Rewrite the graph, in place, into the forms that the delegate runs. Its float result stays the same."""
        return _flow(self, model).transform_for_annotation(model)

    @exclusively
    def annotate(self, model: GraphModule) -> GraphModule:
        """Decide each operator's precision, and mark the graph for torchao's observers."""
        return _flow(self, model).annotate(model)

    def validate(self, model: GraphModule) -> None:
        """Nothing is left to check: `annotate` marks only what the delegate runs."""

    @exclusively
    def explain(self, graph: GraphModule | ExportedProgram) -> Plan:
        """What `prepare_pt2e` would do to each layer of an exported graph, and why. It changes nothing.

        The plan prints as a table, and yields rows with `name`, `operator`, `precision`, `selector` and `reason`.
        """
        transformed = self.transform_for_annotation(editable_copy(graph))
        return _plugin_flow(self).explain(transformed)

    def save_recipe(self, path: PathLike) -> None:
        """Write the selectors as a YAML file, or as JSON if `path` ends in `.json`."""
        recipes.write_recipe(path, settings_of(self, None))

    @classmethod
    def from_recipe(cls, path: PathLike) -> Self:
        """Read a recipe. Nothing that the file names is imported or run."""
        settings = recipes.read_recipe(path)
        quantizer = cls(strict=settings.strict).set_global(settings.selectors.global_config)
        quantizer.target = settings.target
        return _with_selectors(quantizer, settings.selectors)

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
            is_dynamic = quantization_config is not None and read_config(quantization_config).is_dynamic
        except ConfigError:
            return []
        return operators.spellings(is_dynamic)

    @classmethod
    def get_supported_operators(cls) -> list[OperatorConfig]:
        configs = cls.get_supported_quantization_configs()
        return [OperatorConfig(each, cls.get_supported_operator_for_quantization_config(each)) for each in configs]


def _flow(quantizer: XNNPACKQuantizer, graph: GraphModule) -> OwnFlow | PluginFlow:
    """The flow that is calling a hook on this graph."""
    return OwnFlow.running_on(graph) or _plugin_flow(quantizer)


def _plugin_flow(quantizer: XNNPACKQuantizer) -> PluginFlow:
    recovery = quantizer.recovery or Recovery()
    settings = Settings(_selectors(quantizer), quantizer.strict, recovery, target=quantizer.target, user_lowers=True)
    return PluginFlow(quantizer, settings)


def _checked(config: Config) -> QuantizationConfig | None:
    if config is None or config is torch.float16:
        return config
    if isinstance(config, torch.dtype):
        raise ConfigError(
            f"{config} is no config. Pass torch.float16, None for float32, "
            "or the result of get_symmetric_quantization_config for integers."
        )
    if read_config(config).is_narrowed:
        warn(
            "The activation range is narrower than -128..127, and XNNPACK does not clamp to it: beyond the "
            "calibrated range, the program's results will differ from the converted graph's."
        )
    if config.bias is not None and not getattr(config.bias, "dtype", config.weight.dtype).is_floating_point:
        warn("The config's bias spec is ignored: lowering makes the int32 bias itself, and needs it in float.")
    return config


def _selectors(quantizer: XNNPACKQuantizer) -> Selectors:
    return Selectors(
        global_config=quantizer.global_config,
        operator_types=dict(quantizer.operator_type_config),
        module_types=dict(quantizer.module_type_config),
        module_names=dict(quantizer.module_name_config),
        filter_fn=quantizer.filter_fn,
        is_automatic=quantizer._is_automatic,
    )


def _with_selectors(quantizer: _Quantizer, selectors: Selectors) -> _Quantizer:
    quantizer.global_config = selectors.global_config
    quantizer._is_automatic = selectors.is_automatic
    quantizer.operator_type_config = dict(selectors.operator_types)
    quantizer.module_type_config = dict(selectors.module_types)
    quantizer.module_name_config = dict(selectors.module_names)
    quantizer.filter_fn = selectors.filter_fn
    return quantizer


def settings_of(quantizer: XNNPACKQuantizer, recovery: Recovery | None) -> Settings:
    """For the own flow. Later `set_*` calls leave them alone."""
    selectors = _selectors(quantizer)
    private_copy = _with_selectors(copy.copy(quantizer), selectors)
    recovery = recovery or quantizer.recovery or Recovery()
    return Settings(selectors, quantizer.strict, recovery, private_copy, quantizer.target)


def quantizer_of(settings: Settings) -> XNNPACKQuantizer:
    """A new quantizer that gives these settings again."""
    template = settings.quantizer if isinstance(settings.quantizer, XNNPACKQuantizer) else XNNPACKQuantizer()
    quantizer = _with_selectors(copy.copy(template), settings.selectors)
    quantizer.strict = settings.strict
    quantizer.target = settings.target
    quantizer.recovery = None if settings.recovery == Recovery() else settings.recovery
    return quantizer


def comes_from_subclass(settings: Settings) -> bool:
    """Whether the quantizer's class is the user's own, so that its hooks may change what the model computes."""
    return settings.quantizer is not None and type(settings.quantizer) is not XNNPACKQuantizer


def editable_copy(graph: GraphModule | ExportedProgram) -> GraphModule:
    module = graph.module() if isinstance(graph, ExportedProgram) else graph
    if not isinstance(module, GraphModule) or not any("val" in node.meta for node in module.graph.nodes):
        raise ModelError(
            f"Expected an exported graph, and got a {type(graph).__name__}. "
            "Pass torch.export.export(model, example_inputs).module()."
        )
    return copy_graph(module)
