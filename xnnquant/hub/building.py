"""From a `Task` to its `Program`, with one call of the engine."""

import dataclasses
from collections.abc import Mapping

from torch.fx import GraphModule

from xnnquant import progress
from xnnquant.annotation import pipeline
from xnnquant.annotation.planning.decisions import decided_nodes
from xnnquant.config.precisions import PHONE, Processor
from xnnquant.config.settings import Settings
from xnnquant.deploy.build import checked_program
from xnnquant.deploy.method import Method
from xnnquant.deploy.program import Program
from xnnquant.engine import ptq
from xnnquant.hub.memory import give_back_memory
from xnnquant.hub.task import Task, TaskGraph
from xnnquant.hub.text import half_attention, half_cache


def build(task: Task, settings: Settings) -> Program:
    """The task's graphs are used up."""
    give_back_memory()
    with progress.stage("Quantizing"):
        result = ptq.run(task.planned, task.dataset, settings)
    return program_of(task, result, settings)


def program_of(task: Task, result: ptq.Result, settings: Settings) -> Program:
    """The graphs of the engine's result are used up."""
    give_back_memory()
    with progress.stage("Converting"):
        methods: Mapping[str, Method] = {
            name: _converted(graph, result.in_float[name], result.observed[name], settings.target)
            for name, graph in task.graphs.items()
        }
    if task.cut:
        methods = task.cut(methods)
    with progress.stage("Comparing with the model"):
        program = checked_program(task.truth, methods, settings, result.gains)
    program.notes += [*result.notes, *task.notes]
    program.constants = task.constants
    give_back_memory()
    return program


def _converted(graph: TaskGraph, in_float: GraphModule, observed: GraphModule, target: Processor) -> Method:
    graph.last_edit(in_float)
    half_caches: set[str] = set()
    if graph.cache_samples and any(decision.scheme for _, decision in decided_nodes(in_float)):
        half_caches = half_cache.harmless_in_half(in_float, graph.cache_samples)
    if half_caches and target == PHONE:
        half_attention.attend_in_half(in_float, observed, half_caches, graph.cache_samples)
    converted = pipeline.convert(observed)
    graph.last_edit(converted)
    if half_caches:
        half_cache.store_in_half(converted, half_caches)
    return Method(converted, dataclasses.replace(graph.captured, graph=in_float))
