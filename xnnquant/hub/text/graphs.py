"""The cached model as a graph, and the calls that a runner makes of it."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import Dim
from torch.fx import GraphModule

from xnnquant.capture.exporting import FORWARD, Captured, capture
from xnnquant.capture.reference import Reference
from xnnquant.capture.signature import Flat
from xnnquant.deploy.verification.truth import Truth, ask_the_model
from xnnquant.engine.calibration.dataset import Dataset
from xnnquant.errors import ModelError
from xnnquant.graph.layers import LINEAR
from xnnquant.graph.nodes import aten, calls, calls_to, operand
from xnnquant.graph.quantized import is_quantization
from xnnquant.hub.text.cached import CachedModel
from xnnquant.hub.text.state import make_buffers
from xnnquant.runtime.targets import Call

LONGEST_CHUNK = 256  # the program reserves memory for a chunk's attention to the whole context
_DECODED = 3


class Limits(NamedTuple):
    """As `CachedModel` takes them."""

    context: int
    chunk: int
    end_token: int | None

    @staticmethod
    def of(context: int, end_tokens: list[int]) -> "Limits":
        """A runner checks the context only if one call may fill it. Otherwise the program must end the text itself."""
        if context <= LONGEST_CHUNK or not end_tokens:
            return Limits(context, context, None)
        return Limits(context, LONGEST_CHUNK, end_tokens[0])


def inputs_at(tokens: Tensor, position: int = 0) -> Flat:
    return [tokens.reshape(1, -1).clone(), torch.tensor([position])]


@torch.no_grad()
def capture_cached(model: Any, limits: Limits) -> Captured:
    """With the logits of every token, which calibration and scoring need."""
    cached = CachedModel(model, *limits)
    # The example is verified too. A vocabulary starts with special tokens, which in a row make a model erratic.
    example = inputs_at(torch.arange(3) + model.config.get_text_config().vocab_size // 2)
    make_buffers(cached, example)
    try:
        return capture(cached, tuple(example), ({1: Dim.DYNAMIC(max=limits.chunk)}, None), is_private=True)
    except ModelError as error:
        raise ModelError(f"{type(model).__name__} is not supported. {str(error).splitlines()[0]}") from error


@torch.no_grad()
def truth_of(model: Any, exported: Captured, text: Tensor, limits: Limits) -> Truth:
    """What the model itself gives for a runner's calls, and across the sizes of a chunk."""
    cached = CachedModel(model, *limits)
    reference = Reference(cached, lambda *_: lambda *inputs: cached(*inputs)[:, -1:], is_private=True)
    truth = ask_the_model(reference, {FORWARD: exported}, Dataset(opening=runner_calls(text, limits.context)))
    checked = [each._replace(erratic=_after_a_gap(each.calls)) for each in truth.checked]
    # The SQNR of logits says little, and the report has KL.
    return dataclasses.replace(truth, checked=checked, basis="example")


def _after_a_gap(sequence: Sequence[Call]) -> list[int]:
    """The positions of the calls that attend to slots of the cache which no call has written."""
    found = []
    filled = 0
    for index, (_, (tokens, position)) in enumerate(sequence):
        if position > filled:
            found.append(index)
        else:
            filled = int(position) + tokens.shape[1]
    return found


def keep_last_logits(module: GraphModule) -> None:
    """Let the output layer see the last token alone. It is the widest layer, and a runner reads no other row."""
    hidden = calls_to(module, LINEAR)[-1]
    while calls(hidden, LINEAR) or is_quantization(hidden.target):
        hidden = operand(hidden)
    readers = list(hidden.users)
    with module.graph.inserting_after(hidden):
        last = module.graph.call_function(aten.slice.Tensor, (hidden, 1, -1))
    last.meta["val"] = hidden.meta.get("val")
    for reader in readers:
        reader.replace_input_with(hidden, last)
    module.recompile()


def runner_calls(text: Tensor, context: int) -> list[Call]:
    """A prefill in two chunks and then decoding, at the start of the context and up to its very end."""
    count = min(LONGEST_CHUNK, context // 2)
    tokens, found = text.repeat(-(-count // len(text)))[:count], []
    cuts = sorted({0, max(count - _DECODED, 0) // 2, *range(max(count - _DECODED, 0), count + 1)})
    for offset in (0, context - count):
        found += [Call(FORWARD, inputs_at(tokens[a:b], offset + a)) for a, b in itertools.pairwise(cuts)]
    return found
