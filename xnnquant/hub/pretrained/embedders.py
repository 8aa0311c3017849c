"""An embedder as sentence-transformers runs it: an encoder, and then pooling, projection and normalization."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from xnnquant.errors import ModelError
from xnnquant.hub import adapters, loading
from xnnquant.hub.pretrained.checkpoints import Checkpoint, import_extra, stored_json
from xnnquant.hub.pretrained.model import Around

_PROBE = "Where is Rome?"
_LATER_MODULES = ("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout")
_MEAN_POOLING = (
    "The model does not say how to pool its tokens, so the program takes their mean, as sentence-transformers does. "
    "For other pooling, save it with that library."
)


class Embedder(NamedTuple):
    module: nn.Module
    encoder: Any
    tokenizer: Any
    prompt: str  # what comes before each text
    notes: list[str]


class _Embedding(Around):
    """Selectors know the encoder's layers by their own names, and the later ones by their place, as "after.1"."""

    def __init__(self, encoder: Any, later: list[nn.Module], skipped: int = 0) -> None:
        """`skipped` tokens at the start are left out of the pooling."""
        super().__init__(encoder)
        self.after = nn.Sequential(*later).eval()
        self.skipped = skipped
        self.width: int | None = None  # what the vector is cut to
        self.similarity = "cosine"

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.network.forward(input_ids=input_ids, attention_mask=attention_mask)[0]
        if self.skipped:
            attention_mask = attention_mask * (attention_mask.cumsum(1) > self.skipped)
        vector = self.after({"token_embeddings": tokens, "attention_mask": attention_mask})["sentence_embedding"]
        return vector[:, : self.width] if self.width else vector


def load(checkpoint: Checkpoint, tokenizer: Any) -> Embedder:
    library = import_extra("sentence_transformers")
    if checkpoint.library == "transformers":
        encoder = loading.load_model(checkpoint.model, [checkpoint.loader], "an embedder")
        pooling = library.sentence_transformer.modules.Pooling(encoder.config.hidden_size)
        tokenizer = loading.load_tokenizer(tokenizer, encoder, checkpoint.model)
        return Embedder(_Embedding(encoder, [pooling]), encoder, tokenizer, "", [_MEAN_POOLING])

    whole = checkpoint.model
    if not isinstance(whole, nn.Module):
        whole = _stored(library, checkpoint.base or checkpoint.model)
    if checkpoint.base:
        whole[0].model = loading.load_model(checkpoint.model, [checkpoint.loader], "an embedder")
    first, *later = whole
    _require_known_modules([type(module).__name__ for module in whole], "The model")
    encoder = loading.load_model(first.model, [], "an embedder")
    tokenizer = loading.load_tokenizer(tokenizer or first.tokenizer, encoder, None)
    prompt = whole.prompts.get(whole.default_prompt_name) or ""
    pools_prompts = all(getattr(module, "include_prompt", True) for module in later)
    skipped = 0 if pools_prompts else whole.preprocess([_PROBE], prompt=prompt).get("prompt_length", 0)
    module = _Embedding(encoder, [copy.deepcopy(each).to("cpu", torch.float32) for each in later], int(skipped))
    module.width = whole.truncate_dim
    module.similarity = whole.similarity_fn_name
    _require_the_same(whole, module, tokenizer(prompt + _PROBE, truncation=True, return_tensors="pt"))
    prompts = [f"{text!r} for a {name}" for name, text in whole.prompts.items() if text and text != prompt]
    notes = [f"The model has other prefixes too: {', '.join(prompts)}."] if prompts else []
    if prompts and not pools_prompts:
        notes[0] += " The program does not leave those out of its pooling, as the model would."
    return Embedder(module, encoder, tokenizer, prompt, notes)


def advice(module: Any, vector: Tensor) -> str:
    if torch.allclose(vector.norm(), torch.ones(()), atol=1e-4):
        return "is the text's vector, pooled and of length 1. The dot product of two is their similarity."
    measure = {"cosine": "cosine", "dot": "dot product"}.get(module.similarity, f"{module.similarity} distance")
    return f"is the text's vector, pooled. Compare two by their {measure}."


def _stored(library: Any, name: str) -> Any:
    with loading.naming_the_model(name, "an embedder"):
        modules = stored_json(name, "modules.json")
        if any(_has_its_own_code(name, module) for module in modules):
            raise loading.needs_its_own_code(name)
        _require_known_modules([module["type"].rpartition(".")[2] for module in modules], name)
        options = loading.WITHOUT_CODE | {"dtype": torch.float32}
        whole = library.SentenceTransformer(name, device="cpu", trust_remote_code=False, model_kwargs=options)
        _require_all_weights(whole[0].model, name, modules[0]["path"])
    return whole


def _has_its_own_code(name: str, module: dict[str, str]) -> bool:
    """In place of a projection's own activation, sentence-transformers would take tanh."""
    if module["type"].endswith(".Dense"):
        config = stored_json(name, f"{module['path']}/config.json")
        if not config.get("activation_function", "torch.").startswith("torch."):
            return True
    return not module["type"].startswith("sentence_transformers.")


def _require_known_modules(kinds: list[str], name: str) -> None:
    if kinds[0] != "Transformer" or "Pooling" not in kinds or not set(kinds[1:]) <= set(_LATER_MODULES):
        raise ModelError(
            f"{name} has the modules {', '.join(kinds)}. xnnquant takes a Transformer, and after it any of "
            f"{', '.join(_LATER_MODULES)}. For this one, pass a module of your own to xnnquant.quantize."
        )


def _require_all_weights(encoder: Any, name: str, subfolder: str) -> None:
    """sentence-transformers does not say whether some were left random, so transformers is asked."""
    if not adapters.has_adapters(encoder):
        options = loading.WITHOUT_CODE | {"subfolder": subfolder, "config": encoder.config}
        again, found = type(encoder).from_pretrained(name, output_loading_info=True, **options)
        loading.require_all_weights(again, found, name)


@torch.no_grad()
def _require_the_same(whole: Any, module: _Embedding, tokens: Any) -> None:
    """A model may also wrap its texts in a chat, or read another of the encoder's layers."""
    was_training = whole.training
    expected = whole.encode([_PROBE], convert_to_tensor=True, show_progress_bar=False).float().cpu()
    whole.train(was_training)
    found = module(tokens["input_ids"], torch.ones_like(tokens["input_ids"]))
    if expected.shape != found.shape or functional.cosine_similarity(expected, found).min() < 0.999:
        raise ModelError(
            "This embedder does more than to pool its encoder's last layer over a text's tokens. Pass a module of "
            "your own to xnnquant.quantize."
        )
