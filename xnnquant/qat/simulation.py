"""`Simulation`: how the calls of one model are fake-quantized. It names modules and tensors, so copies share it."""

from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch import nn

from xnnquant.observers.fake_quant import WeightFakeQuant
from xnnquant.qat.counterparts import Counterparts
from xnnquant.qat.deployed import Deployed
from xnnquant.qat.exported import ExportedModel
from xnnquant.qat.formulas import Formula
from xnnquant.qat.matching import Counterpart, counterparts_by_place
from xnnquant.qat.sites import Site
from xnnquant.qat.siting import find_sites


@dataclass(frozen=True)
class Simulation:
    sites: dict[int, Site]
    places: dict[tuple[str, str], list[Counterpart]]  # by module and function
    functions: frozenset[str]  # those of all the places
    code: set[CodeType]  # of the functions that the deployed model runs through
    weights: dict[str, list[str]]  # for each tensor of the model that is a quantized weight, its fake quantizers
    formulas: dict[object, Formula] = field(default_factory=dict)  # for an exported model, one for each mode

    @staticmethod
    def of(deployed: Deployed, model: nn.Module) -> "Simulation":
        graph, counterparts = deployed.captured.graph, Counterparts(deployed.exported, deployed.captured.graph)
        sites = find_sites(
            graph, deployed.placement, counterparts, model, catches_up=not isinstance(model, ExportedModel)
        )
        places = counterparts_by_place(deployed.recording.calls, counterparts.layers, sites)
        weights = defaultdict(list)
        for (source, _), fake_quant in deployed.placement.edges.items():
            if isinstance(fake_quant, WeightFakeQuant):
                while source.all_input_nodes:
                    source = source.all_input_nodes[0]
                weights[str(source.target)].append(fake_quant.name)
        return Simulation(sites, places, frozenset(name for _, name in places), deployed.recording.code, dict(weights))

    def __deepcopy__(self, _: Any) -> "Simulation":
        return self
