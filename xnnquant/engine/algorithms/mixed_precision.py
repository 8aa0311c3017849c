"""Take out of static int8 what it is seen to harm: a stem that costs little in float, or whatever it would ruin.

Gradients show which roundings cause the output's noise. Each change that would remove the worst is then tried on
held-out samples. Only xnnquant's own choices are changed, and never a selector's.
"""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from torch.fx import GraphModule, Node

from xnnquant.annotation.observers.fake_quant import FakeQuant, PassThroughFakeQuant, WeightFakeQuant
from xnnquant.annotation.planning import fallbacks
from xnnquant.annotation.planning.annotation import Placement
from xnnquant.annotation.planning.automatic import dynamic_choice
from xnnquant.annotation.planning.decisions import decided_nodes, scheme_of
from xnnquant.annotation.planning.operators import Kind, kind_of
from xnnquant.annotation.planning.planner import fused_chain, plan_again, runs_static
from xnnquant.annotation.planning.rows import layer_name
from xnnquant.config.selectors import AUTOMATIC, choice_of
from xnnquant.engine.calibration.gains import Gain
from xnnquant.engine.calibration.judge import Trial
from xnnquant.engine.calibration.runner import elements
from xnnquant.engine.calibration.sensitivity import gradients
from xnnquant.engine.calibration.simulation import rounding_of
from xnnquant.graph import marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.layers import Layer, layers
from xnnquant.graph.nodes import shape

# All of these are rules of thumb, but for the bytes.
_GRADIENT_SAMPLES = 2
# The output's SQNR:
_CLEAN_DB = 45.0  # a clean model is left alone
_HARMED_DB = 28.0  # a harmed one may have a few operators in float, whatever their time
POOR_DB = 16.0  # a poor one is of no use, so it may give up nearly all its int8, or make all its convs dynamic
# What a change must gain:
MENDING_GAIN_DB = 6.0  # one that mends a model: a whole bit
_WORTH_TIME_DB = 3.0  # one that takes more than the spare time: half the noise
_GAIN_DB = 0.3  # a cheap one
_MOST_SOURCES = 6
_LEAST_EXPLAINED = 0.6  # of the noise, before a return to float is worth a trial
_CHEAP_TRIES = 3
_LEAST_SHARE = 0.08  # of the noise; removing that much gains 0.36 dB, about what a cheap change must
# What all the cheap changes together may add:
_SPARE_TIME = 0.02
_SPARE_BYTES = 0.005
_MORE_BYTES_IN_FLOAT = 3  # for each weight: float32's four against int8's one
_FEW_WEIGHTS = 1 << 18  # how many a small model that is only harmed may have in float
_FEW_CHANNELS = 8  # the dynamic kernels are slow on an image's three
NoiseSource = frozenset[Node]  # the operators that must all leave static int8 for one rounding to go


def is_open(module: GraphModule) -> bool:
    """Whether xnnquant has chosen any of this graph's precisions."""
    return any(each.scheme and each.selector == AUTOMATIC for _, each in decided_nodes(module))


def has_chosen_static(module: GraphModule) -> bool:
    return any(runs_static(layer.node) and _is_ours(frozenset([layer.node])) for layer in layers(module))


def as_dynamic(module: GraphModule) -> GraphModule:
    """Edit it so that all that can does without a static range. A layer that would be large in float keeps its own."""
    for node in filter(runs_static, module.graph.nodes):
        is_large = (layer := Layer.of(node)) and shape(layer.weight)[1] > 1 and fallbacks.dynamic_obstacle(layer)
        if choice_of(node).selector == AUTOMATIC and not is_large:
            node.meta[marks.CHOICE] = dynamic_choice()
    plan_again(module)
    return module


def apply(trial: Trial, method: str) -> list[Gain]:
    """Changes the decisions of one of the trial's graphs."""
    sqnr = trial.score(method).sqnr
    if sqnr > (_CLEAN_DB if any(map(runs_static, trial.graphs[method].graph.nodes)) else _HARMED_DB):
        return []
    shares = _noise_shares(trial, method)
    return _return_worst_to_float(trial, method, shares) or _cheap_changes(trial, method, shares)


def _noise_shares(trial: Trial, method: str) -> list[tuple[NoiseSource, float]]:
    """The largest first."""
    module, placement, noises = trial.graphs[method], trial.placement(method), Counter[NoiseSource]()
    sites: dict[tuple[Node, FakeQuant], set[Node]] = defaultdict(set)  # each rounding, and who needs it
    for (source, reader), fake_quant in placement.edges.items():
        if not isinstance(fake_quant, PassThroughFakeQuant):
            sites[source, fake_quant].update(_through_movement(reader, placement))
    for node in filter(runs_static, module.graph.nodes):
        own = placement.outputs.get(last := fused_chain(node)[-1])
        if own and not isinstance(own, PassThroughFakeQuant):
            sites[last, own].add(node)
    weights = {key: Layer.of(min(readers)) for key, readers in sites.items() if isinstance(key[1], WeightFakeQuant)}
    wanted = [source for source, fake_quant in sites if not isinstance(fake_quant, WeightFakeQuant)]
    wanted += [node for layer in filter(None, weights.values()) for node in (layer.node, layer.input)]
    samples = trial.judge.samples[method][:_GRADIENT_SAMPLES]
    for found in gradients(module, samples, wanted, readings=trial.judge.readings[method]):
        for (source, fake_quant), operators in sites.items():
            rounded = rounding_of(fake_quant)
            if layer := weights.get((source, fake_quant)):
                weight = evaluate(module, source)
                error, gradient = layer.apply(found[layer.input][0], rounded(weight) - weight), found[layer.node][1]
            elif source in found:
                error, gradient = rounded(found[source][0]) - found[source][0], found[source][1]
            else:
                continue
            noises[frozenset(operators)] += float((error * gradient).square().nansum())  # type: ignore[assignment]
    total = sum(noises.values()) or 1
    return [(source, noise / total) for source, noise in noises.most_common() if _is_ours(source)]


def _is_ours(source: NoiseSource) -> bool:
    """A weight that several methods share stays as it is, or it would be stored twice."""
    return all(choice_of(node).selector == AUTOMATIC and marks.SHARED_WEIGHT not in node.meta for node in source)


def _through_movement(reader: Node, placement: Placement) -> set[Node]:
    found, pending = {reader}, [reader]
    while pending:
        if isinstance(placement.outputs.get(node := pending.pop()), PassThroughFakeQuant):
            pending += (users := set(filter(runs_static, node.users)) - found)
            found |= users
    return found


@contextlib.contextmanager
def _changed(module: GraphModule, operators: Iterable[Node], *, to_dynamic: bool = False) -> Iterator[list[bool]]:
    """The change stays only if something is put into the yielded list."""
    before, keep = {node: dict(node.meta) for node in operators}, list[bool]()
    for node in before:
        if to_dynamic:
            node.meta[marks.CHOICE] = dynamic_choice()
        else:
            node.meta[marks.KEEP_FLOAT] = "int8 would cost too much accuracy here, as a trial showed"
    plan_again(module)
    yield keep
    if not keep:
        for node, meta in before.items():
            node.meta = meta
        plan_again(module)


def _names(operators: Iterable[Node]) -> str:
    return ", ".join(layer_name(node) for node in sorted(operators) if Layer.of(node)) or layer_name(min(operators))


def _return_worst_to_float(trial: Trial, method: str, shares: list[tuple[NoiseSource, float]]) -> list[Gain]:
    """The fewest operators whose return to float mends a harmed model, whatever their time."""
    module = trial.graphs[method]
    sqnr = trial.score(method).sqnr
    if not sqnr < _HARMED_DB:
        return []
    total = sum(_weight_count(layer.node) for layer in layers(module) if scheme_of(layer.node))
    most_weights = _most_weights_in_float(total, sqnr)
    chosen: set[Node] = set()
    explained = 0.0
    best: frozenset[Node] = frozenset()
    best_sqnr = sqnr
    for source, share in shares[:_MOST_SOURCES]:
        chosen |= source
        explained += share
        if sum(map(_weight_count, chosen)) > most_weights or best_sqnr >= _HARMED_DB:
            break
        if explained <= _LEAST_EXPLAINED:
            continue
        with _changed(module, chosen):
            after = trial.score(method).sqnr
        least_gain = MENDING_GAIN_DB / 2 if best else MENDING_GAIN_DB
        if after > best_sqnr + least_gain:
            best = frozenset(chosen)
            best_sqnr = after
    if not best or best_sqnr < min(POOR_DB, sqnr + 2 * MENDING_GAIN_DB):  # a chaotic model has no few sources
        return []
    with _changed(module, best) as keep:
        keep.append(True)
    return [Gain("return to float", _names(best), best_sqnr - sqnr)]


def _most_weights_in_float(total: int, sqnr: float) -> float:
    """A poor model may give up nearly all, and a harmed one a few percent, or more if it is small. Rules of thumb."""
    if sqnr < POOR_DB:
        return 0.99 * total
    return max(0.03 * total, min(0.25 * total, _FEW_WEIGHTS))


def _cheap_changes(trial: Trial, method: str, shares: list[tuple[NoiseSource, float]]) -> list[Gain]:
    module, score, gains = trial.graphs[method], trial.score(method), []
    time = _SPARE_TIME * sum(_work(node) for node, each in decided_nodes(module) if each.scheme)
    room = _SPARE_BYTES * sum(_weight_count(layer.node) for layer in layers(module))
    for source, share in shares[:_CHEAP_TRIES]:
        static = list(filter(runs_static, source))
        if not (static and share > _LEAST_SHARE):
            continue
        for to_dynamic in (True, False):
            if to_dynamic and any((layer := Layer.of(node)) and fallbacks.dynamic_obstacle(layer) for node in static):
                continue
            slower = sum(_work(node) * (_dynamic_cost(node) if to_dynamic else 3) for node in static)
            larger = 0 if to_dynamic else _MORE_BYTES_IN_FLOAT * sum(map(_weight_count, static))
            is_lone = to_dynamic and all(Layer.of(node) and _is_between_floats(node) for node in static)
            if larger > room or (slower > time and not is_lone):
                continue
            with _changed(module, static, to_dynamic=to_dynamic) as keep:
                after = trial.score(method)
                gain = after.gain_over(score)
                if gain > (_GAIN_DB if slower <= time else _WORTH_TIME_DB):
                    gains.append(Gain("dynamic ranges" if to_dynamic else "return to float", _names(static), gain))
                    score, time, room = after, max(time - slower, 0), room - larger
                    keep.append(True)
            if keep:
                break
    return gains


def _dynamic_cost(node: Node) -> float:
    """The time that it adds, as a share of its own."""
    if not (layer := Layer.of(node)):
        return 3
    if layer.is_linear and _is_between_floats(node):  # it converts its tensors anyway; a conv's kernels are slower too
        return 0
    return 2.5 if shape(layer.weight)[1] < _FEW_CHANNELS else 0.7


def _is_between_floats(node: Node) -> bool:
    pending = [*node.all_input_nodes, *fused_chain(node)[-1].users]
    for neighbour in pending:
        if runs_static(neighbour) and kind_of(neighbour) is Kind.MOVEMENT and neighbour > node:
            pending += neighbour.users
    return not any(runs_static(each) and kind_of(each) is not Kind.MOVEMENT for each in pending)


def _weight_count(node: Node) -> int:
    return math.prod(shape(layer.weight)) if (layer := Layer.of(node)) else 0


def _work(node: Node) -> float:
    """Its time in int8, roughly, in units of one element's trip through memory."""
    if (layer := Layer.of(node)) is None:
        return elements(node)
    products = _weight_count(node) / layer.out_channels
    return elements(node) * (1 + products / (4 if layer.groups > 1 else 32))
