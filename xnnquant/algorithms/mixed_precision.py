"""Take out of static int8 what it is seen to harm: a stem that costs little in float, or whatever it would ruin.

Gradients show which roundings cause the output's noise. Each change that would remove the worst is then tried on
held-out samples. Only xnnquant's own choices are changed, and never a selector's.
"""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch.fx import GraphModule, Node

from xnnquant.algorithms.technique import Request, Statistics
from xnnquant.calibration import gradients
from xnnquant.calibration.gains import Gain
from xnnquant.calibration.trial import Trials
from xnnquant.config.recovery import Recovery
from xnnquant.config.selectors import AUTOMATIC, choice_of
from xnnquant.graph import attributes, marks
from xnnquant.graph.constants import evaluate
from xnnquant.graph.layers import Layer, layers
from xnnquant.graph.nodes import is_tensor, shape
from xnnquant.observers.fake_quant import FakeQuant, PassThroughFakeQuant, WeightFakeQuant
from xnnquant.planning import fallbacks
from xnnquant.planning.annotation import Placement
from xnnquant.planning.automatic import dynamic_choice
from xnnquant.planning.decisions import decided_nodes, scheme_of
from xnnquant.planning.operators import Kind, kind_of
from xnnquant.planning.planner import fused_chain, layer_name, plan, runs_static

_JUDGED_SAMPLES, _GRADIENT_SAMPLES = 4, 2
_CLEAN_DB, _HARMED_DB, _RUINED_DB = 45.0, 28.0, 16.0
_CURE_DB, _WORTH_TIME_DB, _GAIN_DB = 6.0, 3.0, 0.3
_MOST_CULPRITS, _CHEAP_TRIES, _LEAST_SHARE = 6, 3, 0.08
_SPARE_TIME, _SPARE_BYTES = 0.02, 0.005  # what all the cheap changes together may add
_FEW_WEIGHTS = 1 << 18  # a model that is only harmed may grow by this many, or else by a tenth
_FEW_CHANNELS = 8  # the dynamic kernels are slow on an image's three
Culprit = frozenset[Node]  # the operators that must all leave static int8 for one rounding to go


def wants(module: GraphModule, recovery: Recovery) -> list[Request]:
    return []


def apply(module: GraphModule, statistics: Statistics, recovery: Recovery) -> list[Gain]:
    is_ours = any(each.scheme and each.selector == AUTOMATIC for _, each in decided_nodes(module))
    if recovery.check_ranges is False or not is_ours or not statistics.samples or attributes.state_paths(module):
        return []
    trials = Trials(module, statistics.samples, (statistics.held_out or statistics.samples)[:_JUDGED_SAMPLES])
    sqnr = trials.sqnr()
    if sqnr > (_CLEAN_DB if any(map(runs_static, module.graph.nodes)) else _HARMED_DB):
        return []
    shares = _noise_shares(trials)
    return _cure(trials, shares, sqnr) or _cheap_changes(trials, shares, sqnr)


def _noise_shares(trials: Trials) -> list[tuple[Culprit, float]]:
    """The largest first."""
    placement, generator, noises = trials.placement(), torch.Generator().manual_seed(0), Counter[Culprit]()
    sites: dict[tuple[Node, FakeQuant], set[Node]] = defaultdict(set)  # each rounding, and who needs it
    for (source, reader), fake_quant in placement.edges.items():
        if not isinstance(fake_quant, PassThroughFakeQuant):
            sites[source, fake_quant].update(_through_movement(reader, placement))
    for node in filter(runs_static, trials.module.graph.nodes):
        own = placement.outputs.get(last := fused_chain(node)[-1])
        if own and not isinstance(own, PassThroughFakeQuant):
            sites[last, own].add(node)
    weights = {key: Layer.of(min(readers)) for key, readers in sites.items() if isinstance(key[1], WeightFakeQuant)}
    wanted = [source for source, fake_quant in sites if not isinstance(fake_quant, WeightFakeQuant)]
    wanted += [node for layer in filter(None, weights.values()) for node in (layer.node, layer.input)]
    for sample in trials.judged_on[:_GRADIENT_SAMPLES]:
        found = gradients.backward(trials.module, sample, dict.fromkeys(wanted), generator)
        for (source, fake_quant), operators in sites.items():
            rounded = trials.rounding(source, fake_quant)
            if layer := weights.get((source, fake_quant)):
                weight = evaluate(trials.module, source)
                error, gradient = layer.apply(found[layer.input][0], rounded(weight) - weight), found[layer.node][1]
            elif source in found:
                error, gradient = rounded(found[source][0]) - found[source][0], found[source][1]
            else:
                continue
            noises[frozenset(operators)] += float((error * gradient).square().nansum())  # type: ignore[assignment]
    total = sum(noises.values()) or 1
    return [(culprit, noise / total) for culprit, noise in noises.most_common() if _is_ours(culprit)]


def _is_ours(culprit: Culprit) -> bool:
    return all(choice_of(node).selector == AUTOMATIC for node in culprit)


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
    plan(module, all_embeddings=True)
    yield keep
    if not keep:
        for node, meta in before.items():
            node.meta = meta
        plan(module, all_embeddings=True)


def _names(operators: Iterable[Node]) -> str:
    return ", ".join(layer_name(node) for node in sorted(operators) if Layer.of(node)) or layer_name(min(operators))


def _cure(trials: Trials, shares: list[tuple[Culprit, float]], sqnr: float) -> list[Gain]:
    """The fewest operators whose return to float mends a harmed model, whatever their time."""
    module, chosen, explained = trials.module, set[Node](), 0.0
    total = sum(_weight_count(layer.node) for layer in layers(module) if scheme_of(layer.node))
    most_weights = 0.99 * total if sqnr < _RUINED_DB else max(0.03 * total, min(0.25 * total, _FEW_WEIGHTS))
    best: tuple[float, frozenset[Node]] = sqnr, frozenset()
    for culprit, share in shares[:_MOST_CULPRITS] if sqnr < _HARMED_DB else ():
        chosen, explained = chosen | culprit, explained + share
        if sum(map(_weight_count, chosen)) > most_weights or best[0] >= _HARMED_DB:
            break
        if explained > 0.6:
            with _changed(module, chosen):
                if (after := trials.sqnr()) > best[0] + _CURE_DB / (2 if best[1] else 1):
                    best = after, frozenset(chosen)
    if best[0] < min(_RUINED_DB, sqnr + 2 * _CURE_DB) or not best[1]:  # a chaotic model has no few culprits
        return []
    with _changed(module, best[1]) as keep:
        keep.append(True)
    return [Gain("return to float", _names(best[1]), best[0] - sqnr)]


def _cheap_changes(trials: Trials, shares: list[tuple[Culprit, float]], sqnr: float) -> list[Gain]:
    module, gains = trials.module, []
    time = _SPARE_TIME * sum(_work(node) for node, each in decided_nodes(module) if each.scheme)
    room = _SPARE_BYTES * sum(_weight_count(layer.node) for layer in layers(module))
    for culprit, share in shares[:_CHEAP_TRIES]:
        static = list(filter(runs_static, culprit))
        for to_dynamic in (True, False) if static and share > _LEAST_SHARE else ():
            if to_dynamic and any((layer := Layer.of(node)) and fallbacks.dynamic_obstacle(layer) for node in static):
                continue
            slower = sum(_work(node) * (_dynamic_cost(node) if to_dynamic else 3) for node in static)
            larger = 0 if to_dynamic else 3 * sum(map(_weight_count, static))
            is_lone = to_dynamic and all(Layer.of(node) and _is_between_floats(node) for node in static)
            if larger > room or (slower > time and not is_lone):
                continue
            with _changed(module, static, to_dynamic=to_dynamic) as keep:
                if (after := trials.sqnr()) > sqnr + (_GAIN_DB if slower <= time else _WORTH_TIME_DB):
                    gains.append(
                        Gain("dynamic ranges" if to_dynamic else "return to float", _names(static), after - sqnr)
                    )
                    sqnr, time, room = after, max(time - slower, 0), room - larger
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
    results = (
        math.prod(size if isinstance(size, int) else size.node.hint or 1 for size in shape(node))
        if is_tensor(node)
        else 0
    )
    if (layer := Layer.of(node)) is None:
        return results
    products = _weight_count(node) / layer.out_channels
    return results * (1 + products / (4 if layer.groups > 1 else 32))
