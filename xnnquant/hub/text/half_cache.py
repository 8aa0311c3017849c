"""Keep the cache of keys and values in float16, in each layer where that is harmless.

For a product that stays float32, the delegate converts the filled part as it reads it, which costs what the smaller
copy saves. `half_attention.py` says which products read it as it is.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.engine.calibration import runner
from xnnquant.engine.calibration.dataset import Sample
from xnnquant.graph import attributes
from xnnquant.graph.constants import evaluate
from xnnquant.graph.editing import Builder, bypass
from xnnquant.graph.layers import LINEAR
from xnnquant.graph.marks import runs_half
from xnnquant.graph.nodes import arguments, aten, calls, calls_to, operand, shape, sole_user, value
from xnnquant.hub.text.kv_cache import KEYS

_LARGEST = torch.finfo(torch.float16).max
HEADROOM = 16  # over the largest value in calibration
_MOST_ERROR = 2.0**-7  # of a score, or as a share of attention's result: about one step of the int8 that follows


class _Cache(NamedTuple):
    path: str
    write: Node
    read: Node  # the part that is attended to


def _caches(graph: GraphModule) -> Iterator[_Cache]:
    for write in calls_to(graph, aten.index_put.default):
        reads = [user for user in write.users if not attributes.is_closing_store(user)]
        if (
            operand(write).op == "get_attr"
            and len(reads) == 1
            and calls(reads[0], aten.slice.Tensor, aten.narrow.default, aten.index_select.default)
        ):
            yield _Cache(str(operand(write).target), write, reads[0])


def caches_by_product(graph: GraphModule) -> dict[Node, _Cache]:
    """Each cache that one product reads, as it is or transposed."""
    products: dict[Node, _Cache] = {}
    for cache in _caches(graph):
        reader = sole_user(cache.read)
        reader = sole_user(reader) if reader and calls(reader, aten.permute.default) else reader
        if reader and calls(reader, aten.bmm.default):
            products[reader] = cache
    return products


@torch.no_grad()
def harmless_in_half(graph: GraphModule, samples: Sequence[Sample]) -> set[str]:
    """The paths of the caches whose rounding hardly changes the product that reads them."""
    products = caches_by_product(graph)
    wanted = {node for product, cache in products.items() for node in (operand(product), cache.read)}
    values, harmless = dict[Node, Tensor](), {cache.path for cache in products.values()}

    def visit(node: Node, result: Any) -> None:
        if node in wanted:
            values[node] = result
        if cache := products.get(node):
            exact, rows = values.pop(cache.read), values.pop(operand(node))
            error = evaluate(graph, node, {cache.read: exact.half().float() - exact, operand(node): rows})
            size = 1.0 if KEYS in cache.path else result.square().mean().sqrt()
            if not (error.square().mean().sqrt() <= _MOST_ERROR * size and exact.abs().max() * HEADROOM < _LARGEST):
                harmless.discard(cache.path)

    for sample in samples:
        runner.run(graph, [sample], visit)
    return harmless


def transpose_keys(graph: GraphModule) -> None:
    """Store the keys of each float16 product as [heads, width, slots], which Arm packs with far less work.

    That halves such a product for one token. A window's keys stay, as they would be picked number by number.
    """
    for product, (path, write, read) in caches_by_product(graph).items():
        transposed = operand(product, 1)
        if not runs_half(product) or transposed is read or not calls(read, aten.narrow.default):
            continue
        attributes.store(graph, path, attributes.fetch(graph, path).mT.contiguous())
        _, positions = arguments(write)["indices"]
        write.update_arg(1, [None, None, positions])
        write.update_arg(2, Builder(graph, write).permute(operand(write, 2), [0, 2, 1]))
        read.update_arg(1, 2)
        bypass(transposed, read)
        for node in {operand(write), write, *write.users}:  # the read, and the store that closes the graph
            heads, slots, width = shape(node)
            node.meta["val"] = value(node).new_empty([heads, width, slots])
    graph.recompile()


def store_in_half(module: GraphModule, paths: Collection[str]) -> None:
    """For a converted graph."""
    graph = module.graph
    for path, write, read in [cache for cache in _caches(module) if cache.path in paths]:
        attributes.store(module, path, attributes.fetch(module, path).half())
        _bound_what_is_written(write)
        with graph.inserting_before(write):
            write.update_arg(2, graph.call_function(aten.to.dtype, (write.args[2], torch.float16)))
        with graph.inserting_after(read):
            widened = graph.call_function(aten.to.dtype, (read, torch.float32))
        read.replace_all_uses_with(widened, lambda user, widened=widened: user is not widened)  # type: ignore[misc]
    module.recompile()


def _bound_what_is_written(write: Node) -> None:
    """So that no key or value is infinite. Straight after a linear, its kernel does that for free."""
    reader, source = write, operand(write, 2)
    while calls(source, aten.reshape.default, aten.permute_copy.default) and sole_user(source):
        reader, source = source, operand(source)
    if not calls(source, LINEAR) or not sole_user(source):
        reader, source = write, operand(write, 2)
    with write.graph.inserting_before(reader):
        bounded = write.graph.call_function(aten.hardtanh.default, (source, -_LARGEST, _LARGEST))
    reader.replace_input_with(source, bounded)
