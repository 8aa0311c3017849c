"""Which parts of a picture model's answer its program returns, and what the app does with them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from xnnquant.errors import ModelError
from xnnquant.graph.torch_private import pytree
from xnnquant.hub.pretrained.model import LABELS_FILE, Kind

_FIELDS = {
    Kind.PICTURE_CLASSES: ("logits",),
    Kind.PICTURE_FEATURES: ("image_embeds", "last_hidden_state", "pooler_output", "feature_maps"),
    Kind.DETECTION: ("logits", "pred_boxes"),
    Kind.SEGMENTATION: ("logits", "pred_boxes", "pred_masks", "class_queries_logits", "masks_queries_logits"),
    Kind.DEPTH: ("predicted_depth",),
}
CLASS_SCORES = (
    f"has a logit for each class. The largest is the answer, and line i of {LABELS_FILE}, from 0, names class i."
)
_VECTOR = "is the picture's vector. Compare two by their cosine."
_MASKS = "has each query's mask, where it is above 0. Scale it to the picture that was passed."
_ADVICE = {
    "image_embeds": _VECTOR,
    "pooler_output": _VECTOR,
    "last_hidden_state": "has the last layer's features.",
    "feature_maps": "has one stage's features.",
    "pred_boxes": "has each query's box: its centre's x and y, its width and its height, as shares of the picture.",
    "pred_masks": _MASKS,
    "masks_queries_logits": _MASKS,
}
_DEPTHS = {"relative": "a relative inverse depth, so larger is nearer", "metric": "the depth in metres"}


def names_in(answer: Any, kind: Kind) -> list[str]:
    """In the model's order. None for timm's answer, which is one tensor."""
    if not isinstance(answer, Mapping):
        return []
    names = [name for name in answer if name in _FIELDS[kind] and answer[name] is not None]
    if not names:
        raise ModelError(f"The model answers with {', '.join(answer)}, unlike {kind.value}. Use xnnquant.quantize.")
    return names


def advice(answer: Any, kind: Kind, config: Any) -> str:
    named = [(name, leaf) for name in names_in(answer, kind) for leaf in pytree.tree_leaves(answer[name])]
    if not named:
        name = "logits" if kind is Kind.PICTURE_CLASSES else "pooler_output"
        named = [(name, leaf) for leaf in pytree.tree_leaves(answer)]
    sentences = [
        f"Output {position}, float32 {list(output.shape)}, {_advice_on(name, output, kind, config)}"
        for position, (name, output) in enumerate(named)
    ]
    return " ".join(sentences)


def class_advice(config: Any) -> str:
    """For the scores of a whole picture or text."""
    problem = getattr(config, "problem_type", None)
    if problem == "multi_label_classification":
        return f"has a logit for each class, which applies if that is above 0. Line i of {LABELS_FILE} names class i."
    if problem == "regression":
        return "has the model's estimates."
    return f"{CLASS_SCORES} A softmax gives probabilities."


def _advice_on(name: str, output: Tensor, kind: Kind, config: Any) -> str:
    if name in _ADVICE:
        return _ADVICE[name]
    if kind is Kind.DEPTH:
        meaning = _DEPTHS.get(getattr(config, "depth_estimation_type", ""), "the depth, on the model's own scale")
        return f"has for each pixel {meaning}. Scale it to the picture that was passed."
    if kind is Kind.PICTURE_CLASSES:
        return class_advice(config)
    naming = f"Line i of {LABELS_FILE}, from 0, names class i."
    if output.dim() == 4:
        return f"has a map of logits for each class. Scale them to the picture, and take each pixel's largest. {naming}"
    if output.shape[-1] > config.num_labels:
        scores = "Take their softmax, drop the last, which is for no object,"
    else:
        scores = "Take their sigmoid,"
    return f"has each query's logits. {scores} and keep the queries that score above a threshold such as 0.5. {naming}"
