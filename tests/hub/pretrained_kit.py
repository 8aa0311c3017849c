"""Tiny models of timm, transformers and sentence-transformers in their folders, and pictures and texts for them."""

import json
import re
import string

import numpy as np
import pytest
import torch

from xnnquant.hub.pretrained.checkpoints import identify
from xnnquant.hub.pretrained.opening import open_pretrained
from xnnquant.hub.vision import drawing

transformers = pytest.importorskip("transformers")
sentence_transformers = pytest.importorskip("sentence_transformers")
timm = pytest.importorskip("timm")
peft = pytest.importorskip("peft")
Image = pytest.importorskip("PIL.Image")

CLASSES = ["red", "green", "blue"]
TEXTS = ["A cat sat on the mat.", "Why?", "It rains in the hills today", "No, thanks", "Dogs bark at 3 cars"]
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
TOKENS += [f"##{letter}" for letter in string.ascii_lowercase]
TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def saved(folder, *things):
    for thing in things:
        thing.save_pretrained(str(folder))
    return str(folder)


def opened(model, **form):
    return open_pretrained(identify(model), {}, **form)[0]


@torch.no_grad()
def answer(pretrained, source):
    """Of what the program is made from, in float."""
    return pretrained.module(*pretrained.inputs(pretrained.encode(source)))


def tokenizer():
    return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(TOKENS)})


def text_model(loader="AutoModel", family="bert", **changes):
    settings = TINY | {"vocab_size": len(TOKENS), "max_position_embeddings": 40, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(family, **settings | {"pad_token_id": 0} | changes)
    return getattr(transformers, loader).from_config(config).eval()


def embedder(folder, pooling="mean", family="bert", **options):
    """With a projection and a normalization."""
    modules = sentence_transformers.sentence_transformer.modules
    encoder = modules.Transformer(saved(folder / "encoder", text_model(family=family), tokenizer()))
    pooled = modules.Pooling(32, pooling, include_prompt="prompts" not in options)
    later = [pooled, modules.Dense(32, 16), modules.Normalize()]
    return sentence_transformers.SentenceTransformer(modules=[encoder, *later], device="cpu", **options)


def timm_model(folder, architecture="test_resnet", labels=CLASSES, change=None, **arguments):
    model = timm.create_model(architecture, num_classes=len(labels), **arguments).eval()
    model.pretrained_cfg = model.pretrained_cfg | {"input_size": (3, 32, 32)}
    if change:
        change(model)
    config = {"label_names": labels} if labels else {}
    timm.models.save_for_hf(model, folder, model_config=config, model_args=arguments, safe_serialization=True)
    return model


def photo(number=0, size=(90, 60)):
    return drawing.draw(number).resize(size)


def by_the_report(notes, picture):
    """What an app's author would make of the note on a picture's preprocessing, from its words alone."""
    (note,) = [each for each in notes if each.startswith("Before the call")]
    method = Image.Resampling[re.search(r"\((\w+), antialiased", note)[1].upper()]
    if "stretch" in note:
        size = numbers(r"to (\d+) x (\d+)", note)
    else:
        covered = numbers(r"covers (\d+) x (\d+)", note) or 2 * numbers(r"side has (\d+)", note)
        factor = max(covered[0] / picture.width, covered[1] / picture.height)
        size = [round(side * factor) for side in picture.size]
    width, height = numbers(r"central (\d+) x (\d+)", note) or size
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    frame = torch.from_numpy(np.array(picture.resize(size, method).crop((left, top, left + width, top + height))))
    if "uint8" in note:
        return frame
    order = ["RGB".index(letter) for letter in re.search(r"its (\w+) planes", note)[1]]
    mean, deviation = (
        torch.tensor(json.loads(each)) for each in re.search(r"mean (\[.*\]) and std (\[.*\])", note).groups()
    )
    return ((frame[..., order] / 255 - mean) / deviation).permute(2, 0, 1)[None].contiguous()


def numbers(pattern, text):
    found = re.search(pattern, text)
    return [int(each) for each in found.groups()] if found else []
