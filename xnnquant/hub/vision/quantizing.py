"""`quantize_language_model(images=True)`: from a vision-language model to a program for `MultimodalRunner`."""

import dataclasses
import functools
import itertools
from typing import Any

import torch
from torch.fx import GraphModule

from xnnquant import progress
from xnnquant.capture.exporting import FORWARD
from xnnquant.config.settings import Settings
from xnnquant.deploy.program import Program
from xnnquant.deploy.simulation import simulate
from xnnquant.engine.calibration.dataset import Dataset, Sample
from xnnquant.engine.calibration.sensitivity import as_kl, gradients
from xnnquant.engine.search import weight_widths
from xnnquant.engine.search.configs import DYNAMIC, FOUR_BIT
from xnnquant.engine.search.weight_widths import Probe
from xnnquant.graph import scratch
from xnnquant.hub import loading
from xnnquant.hub.memory import give_back_memory
from xnnquant.hub.samples import decoder_dataset, with_an_encoder
from xnnquant.hub.scoring import Script
from xnnquant.hub.search import Choosing, TaskSearch
from xnnquant.hub.task import Task, TaskGraph
from xnnquant.hub.text import chat, graphs, preparation
from xnnquant.hub.text import windows as text
from xnnquant.hub.text.generation import runner_constants
from xnnquant.hub.text.preparation import JUDGING
from xnnquant.hub.text.tokenizer import files_for_the_runner
from xnnquant.hub.vision import chats, decoder, drawing, examples, methods, reporting
from xnnquant.hub.vision.encoder import ENCODER, PictureEncoder, require_an_encoder
from xnnquant.hub.vision.processor import OneTile, load_processor
from xnnquant.hub.vision.prompts import PictureLayout
from xnnquant.hub.vision.runner import picture_constants
from xnnquant.runtime.multimodal import require_a_release_for_pictures
from xnnquant.runtime.targets import Call

_TEXT_ONE_IN = 3  # of the fitted windows. Answers about a few pictures use few of the model's words.
_FIRST_TOKENS = 4  # of an answer. They say what it is about, and the later ones mostly follow from them.
_ON_DRAWN_PICTURES = "The KL is of drawn pictures, and that of photos is higher. Pass your own as calibration."


def quantize_with_pictures(
    model: Any,
    processor: Any,
    calibration: Any,
    context: int,
    max_kl: float | None,
    max_bytes: int | None,
    settings: Settings,
    device: torch.device,
    *,
    takes_floats: bool,
) -> tuple[Task, Program]:
    """Without a limit the decoder is int8, and is not searched for the smallest one within a KL as for text.

    An answer about a picture turns on its first word, which 4 bits harm more than the later ones. And rounding that
    was fitted to drawn pictures does worse on photos than its KL on other drawn ones says. Even int8 changes that
    word too often, so its inputs are mixed, and its noisiest layers are float.
    """
    require_a_release_for_pictures()
    has_a_limit = max_kl is not None or max_bytes is not None
    given = [] if calibration is None else examples.read_drawn(examples.examples_in(calibration))
    settings = dataclasses.replace(settings, mixes_int8_inputs=True)
    with progress.every_stage(), scratch.in_use():
        task, choosing_scripts, layout = _picture_task(
            model, processor, given, context, max_kl, max_bytes, settings, device, takes_floats=takes_floats
        )
        search = TaskSearch(task, settings, preparation.probes(task.dataset, decoder.first_answers))
        if has_a_limit:
            choosing = _seen_through(search.settled_graphs()[ENCODER], choosing_scripts, layout.token)
            program = search.best(max_kl, max_bytes, choosing)
        elif settings.recovery.mix_precisions is False:
            program = search.in_int8({})
        else:
            probes = _probes_of_first_words(task)
            program = search.in_int8(weight_widths.worth_float(task.planned, probes, settings.target))
    return task, program


def _picture_task(
    model: Any,
    processor: Any,
    given: list[examples.PictureExample],
    context: int,
    max_kl: float | None,
    max_bytes: int | None,
    settings: Settings,
    device: torch.device,
    *,
    takes_floats: bool,
) -> tuple[Task, list[Script], PictureLayout]:
    """With the scripts that a search chooses by."""
    has_a_limit = max_kl is not None or max_bytes is not None
    with progress.stage("Loading"):
        loaded = loading.load_language_model(model)
        require_an_encoder(loaded)
        tile = OneTile(load_processor(processor, loaded, model), loaded, is_float=takes_floats)
        tokenizer, layout = tile.tokenizer, tile.layout
        ends = chat.end_tokens(loaded, tokenizer)
        files = files_for_the_runner(
            tokenizer, [lambda text: layout.written(tokenizer, layout.asking(tokenizer, text))], ends
        )
        limits = chats.limits_for(tile, loading.fit_context(loaded, context), ends)
        constants = runner_constants(loaded, tokenizer, limits)
        constants |= picture_constants(tile.frame, layout, len(loaded.get_output_embeddings().weight))
        chosen = examples.choose_examples(given, tile.frame, layout.placeholder, has_a_search=max_kl is not None)
        encoder = PictureEncoder(loaded, tile)
        features = functools.cache(encoder.own_answer)  # a tensor's hash is its identity
        first = tile.frame.around(drawing.draw(0))  # the result keeps it, so it is none of the user's
        probe = chats.opened(tile, first, features(first), chosen.prompts[0], limits.chunk)
        rewired, _ = preparation.rewired(loaded)
        inputs = decoder.Inputs.of(probe.tokens, layout.token, probe.features)
        looks_ahead = decoder.find_attention(loaded, rewired, tile.inputs(first, probe.question), inputs)
    with progress.stage("Exporting"):
        seeing = encoder.capture(first)
        joined = decoder.capture_joined(rewired, limits, looks_ahead)
        coarsest = FOUR_BIT if has_a_limit else DYNAMIC
        preparation.plan(joined.graph, settings, max_bytes, beside=[seeing.graph], coarsest=coarsest)
    give_back_memory()
    count = preparation.window_count(loaded) if has_a_limit else preparation.FEWEST_WINDOWS
    dataset, choosing, reported = _data(loaded, tile, chosen, features, count, limits, looks_ahead, device)
    fitted_pictures = [each.picture for each in chosen.split.fitted]
    judging_pictures = [each.picture for each in chosen.split.judging]
    notes = [_note_for_an_app(tile, limits.chunk), *files.notes]
    if has_a_limit and chosen.is_made_up:
        notes.append(_ON_DRAWN_PICTURES)

    def script_of(whole: chats.Chat) -> Script:
        logits = chats.logits_of(loaded, tile, whole)
        return reporting.script_of(whole, logits, layout, limits.chunk, is_made_up=chosen.is_made_up)

    with progress.stage("Asking the model"):
        first_logits = chats.logits_of(loaded, tile, reported[0])
        task = Task(
            graphs={
                ENCODER: TaskGraph(seeing),
                FORWARD: preparation.decoder_graph(joined, dataset),
            },
            dataset=with_an_encoder(dataset, ENCODER, fitted_pictures, judging_pictures),
            truth=methods.truth_of(loaded, reported[0], first_logits, layout, limits, looks_ahead),
            scripts=[script_of(each) for each in reported],
            contract=reporting.contract(layout),
            constants=constants,
            files=files.by_name(),
            notes=notes,
            cut=functools.partial(methods.cut_methods, looks_ahead=looks_ahead),
        )
        return task, [script_of(each) for each in choosing], layout


def _probes_of_first_words(task: Task) -> dict[str, Probe]:
    """The encoder's noise counts as KL too, so it is weighed by the decoder's gradient in a chat about each picture."""
    fitted = task.dataset.only(FORWARD).fitted
    with_pictures = [each for each in fitted if decoder.Inputs(*each.inputs).is_picture.any()]
    openings = [decoder.first_answers(each, _FIRST_TOKENS) for each in with_pictures]
    pictures = task.dataset.only(ENCODER).fitted
    graph = task.planned[FORWARD]
    _, _, embeddings, _, _ = graph.graph.find_nodes(op="placeholder")
    directions = []
    for opening in openings[: len(pictures)]:
        is_picture = decoder.Inputs(*opening.inputs).is_picture.flatten()
        _, gradient = next(gradients(graph, [opening], [embeddings], as_kl))[embeddings]
        directions.append(gradient[:, is_picture])
    waiting = iter(directions)
    return {ENCODER: Probe(pictures, _FIRST_TOKENS, lambda *_: next(waiting)), FORWARD: Probe(openings, _FIRST_TOKENS)}


def _seen_through(encoder: GraphModule, scripts: list[Script], picture_token: int) -> Choosing:
    """So that the simulated KL includes the error of the converted encoder."""
    held_out: list[chats.Chat] = [script.sample for script in scripts]
    answers = simulate({ENCODER: encoder}, [Call(ENCODER, [each.picture]) for each in held_out])
    samples = []
    for whole, outputs in zip(held_out, answers, strict=True):
        seen = whole._replace(features=outputs[0]) if outputs else whole
        samples.append(seen.sample(picture_token))
    return Choosing(scripts, samples, [each.is_answer for each in held_out])


def _note_for_an_app(tile: OneTile, chunk: int) -> str:
    before, after = tile.layout.texts(tile.layout.asking(tile.tokenizer, "{text}"))
    return (
        f"A runner applies no chat template, and does not resize. Send {before!r}, then the picture, {tile.frame}, "
        f"and then {after!r}. Send a later prompt as {chat.prompt_formats(tile.tokenizer, '{text}')[1]!r}. "
        f"Each text may have {chunk} tokens."
    )


def _data(
    model: Any,
    tile: OneTile,
    chosen: examples.Examples,
    features: Any,
    count: int,
    limits: graphs.Limits,
    looks_ahead: bool,
    device: torch.device,
) -> tuple[Dataset, list[chats.Chat], list[chats.Chat]]:
    """For the engine, the search and the report. The encoder runs once for a picture, however many chats it is in."""
    split = chosen.split
    prompts = itertools.cycle(chosen.prompts)
    texts = count // _TEXT_ONE_IN
    fitted = itertools.islice(itertools.cycle(split.fitted), count - texts)
    shown = [*split.reported, *split.choosing, *split.judging, *fitted]
    openings = []
    with progress.stage("Looking at the pictures", len(shown)) as bar:
        for picture, prompt in shown:
            openings.append(chats.opened(tile, picture, features(picture), prompt or next(prompts), limits.chunk))
            bar.update()
    written = chats.continued(
        model, tile, openings, chosen.prompts, longest=limits.chunk, looks_ahead=looks_ahead, device=device
    )
    windows = text.write_windows(
        model, tile.tokenizer, count=texts, length=min(len(written[0].tokens), graphs.LONGEST_CHUNK), device=device
    )
    reported = written[: len(split.reported)]
    others = written[len(reported) :]
    choosing = others[: len(split.choosing)]
    samples = [each.sample(tile.layout.token) for each in others[len(choosing) :]]
    for number, window in enumerate(windows, 1):
        inputs = decoder.Inputs.of_text(window, written[0].features.shape[-1])
        samples.insert(JUDGING + number * _TEXT_ONE_IN - 1, Sample(FORWARD, list(inputs)))
    return decoder_dataset(samples[JUDGING:], samples[:JUDGING], device), choosing, reported
