"""The three methods that `MultimodalRunner` calls, and what each must answer.

The runner gives `text_decoder` nothing but embeddings and a position. Where a picture's tokens look ahead, it must
know that they are a picture's. The embeddings then have one more channel, which is 1 for a picture and 0 for text.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.fx.graph import CodeGen

from xnnquant.capture.exporting import FORWARD
from xnnquant.capture.reference import Outputs
from xnnquant.capture.signature import Flat, TensorInput
from xnnquant.deploy.method import Method
from xnnquant.deploy.verification.truth import Answered, Truth
from xnnquant.graph.attributes import copy_graph
from xnnquant.graph.editing import bypass, tidy
from xnnquant.graph.nodes import aten, is_size, operand, shape
from xnnquant.graph.torch_private import pytree
from xnnquant.hub.text.cached import CachedModel
from xnnquant.hub.text.graphs import Limits, inputs_at, runner_calls
from xnnquant.hub.vision.chats import Chat
from xnnquant.hub.vision.decoder import Inputs, seams
from xnnquant.hub.vision.encoder import ENCODER
from xnnquant.hub.vision.prompts import PictureLayout
from xnnquant.runtime.targets import Call

TABLE, DECODER = "token_embedding", "text_decoder"
_DECODED = 3


def cut_methods(graphs: Mapping[str, Method], looks_ahead: bool) -> dict[str, Method]:
    """From the encoder and the joined decoder, which stay as they are."""
    seeing, whole = graphs[ENCODER], graphs[FORWARD]
    specs, example = Inputs(*whole.signature.inputs), Inputs(*whole.source.example)
    rows: Any = specs.embeddings
    rows = dataclasses.replace(rows, sizes=(*rows.sizes[:2], rows.sizes[2] + looks_ahead))
    methods = {
        ENCODER: _edited(seeing, lambda _: None, seeing.signature.inputs, seeing.source.example),
        TABLE: _edited(whole, _keep_the_table, [specs.tokens], [example.tokens]),
        DECODER: _edited(
            whole,
            lambda graph: _keep_the_decoder(graph, looks_ahead),
            [rows, specs.position],
            [_flagged(torch.ones_like(example.embeddings), 0, looks_ahead), example.position],
        ),
    }
    if looks_ahead:
        for name, flag in ((ENCODER, 1.0), (TABLE, 0.0)):
            _append_flag(methods[name].graph, flag)
            _append_flag(methods[name].source.graph, flag)
    return methods


def _edited(
    method: Method, edit: Callable[[GraphModule], None], specs: Sequence[TensorInput | Any], example: Flat
) -> Method:
    converted, in_float = graphs = copy_graph(method.graph), copy_graph(method.source.graph)
    for graph in graphs:
        edit(graph)
        graph.graph.set_codegen(CodeGen())  # the old one names the old inputs
        tidy(graph)
    nesting = pytree.tree_structure((tuple(example), {}))
    signature = dataclasses.replace(
        method.signature, names=tuple(each.name for each in specs), in_spec=nesting, inputs=tuple(specs)
    )
    return Method(converted, dataclasses.replace(method.source, graph=in_float, signature=signature, example=example))


def _read_sizes_from(source: Node) -> None:
    """All inputs but the position have the number of tokens as their second size."""
    for node in source.graph.find_nodes(op="placeholder"):
        for reader in [user for user in node.users if is_size(user)]:
            reader.replace_input_with(node, source)


def _keep_the_table(module: GraphModule) -> None:
    graph = module.graph
    _read_sizes_from(graph.find_nodes(op="placeholder")[0])
    graph.output_node().args = ((operand(seams(module)[0], 2),),)
    for node in reversed(graph.nodes):
        if node.op != "output" and not node.users:
            graph.erase_node(node)


def _keep_the_decoder(module: GraphModule, looks_ahead: bool) -> None:
    graph, (join, mask) = module.graph, seams(module)
    tokens, position, embeddings, is_picture, is_answer = graph.find_nodes(op="placeholder")
    _read_sizes_from(embeddings)
    bypass(mask, next(each for each in mask.all_input_nodes if each is not is_answer))
    width, rows = shape(embeddings)[-1], embeddings
    if looks_ahead:
        with graph.inserting_before(is_answer.next):
            rows = graph.call_function(aten.slice.Tensor, (embeddings, 2, 0, width))
            flag = graph.call_function(aten.slice.Tensor, (embeddings, 2, width, width + 1))
            is_picture.replace_all_uses_with(graph.call_function(aten.gt.Scalar, (flag, 0.5)))
        rows.meta["val"] = join.meta["val"]
    bypass(join, rows)
    graph.eliminate_dead_code()
    for unused in (tokens, is_picture, is_answer):
        graph.erase_node(unused)
    embeddings.append(position)


def _append_flag(module: GraphModule, flag: float) -> None:
    (result,) = (output := module.graph.output_node()).all_input_nodes
    with module.graph.inserting_before(output):
        output.replace_input_with(
            result, module.graph.call_function(aten.constant_pad_nd.default, (result, [0, 1], flag))
        )
    module.recompile()


def _flagged(embeddings: Tensor, flag: float, looks_ahead: bool) -> Tensor:
    return nn.functional.pad(embeddings, (0, 1), value=flag) if looks_ahead else embeddings


@torch.no_grad()
def truth_of(model: Any, chat: Chat, logits: Tensor, layout: PictureLayout, limits: Limits, looks_ahead: bool) -> Truth:
    """A runner's calls for the start of a chat, whose `logits` the model gave, and at the context's end."""

    def answered(steps: list[tuple[list[int] | Tensor, int, Tensor]]) -> Answered:
        calls: list[Call] = []
        outputs: list[Outputs] = []
        for part, position, expected in steps:
            if isinstance(part, Tensor):
                call, rows = Call(ENCODER, [part]), _flagged(chat.features, 1, looks_ahead)
            else:
                call = Call(TABLE, inputs_at(torch.tensor(part))[:1])
                rows = _flagged(model.get_input_embeddings()(*call.inputs), 0, looks_ahead)
            calls += [call, Call(DECODER, [rows, torch.tensor([position])])]
            outputs += [[rows], [expected.reshape(1, 1, -1).clone()]]
        return Answered(calls, outputs)

    tokens, steps, position = chat.tokens.tolist(), [], 0
    prompt = layout.parts(tokens[: chat.prompt_length], [chat.picture], limits.chunk)
    for part in [*prompt, *([token] for token in tokens[chat.prompt_length :][:_DECODED])]:
        end = position + (layout.count if isinstance(part, Tensor) else len(part))
        steps.append((part, position, logits[end - 1]))
        position = end
    cached, late = CachedModel(model, *limits), runner_calls(chat.tokens[chat.tokens != layout.token], limits.context)
    at_the_end = [(text[0].tolist(), int(at), cached(text, at)[0, -1]) for _, (text, at) in late[len(late) // 2 :]]
    opening = answered(steps)
    ending = answered(at_the_end)
    after_a_gap = [index for index, call in enumerate(ending.calls) if call.method == DECODER]
    return Truth([opening, ending._replace(erratic=after_a_gap)], scored=opening)
