"""A model that takes a text or a pair of texts: a classifier, a tagger, a reranker or an embedder."""

import copy
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional

from xnnquant.errors import ConfigError, ModelError, summary
from xnnquant.hub import loading
from xnnquant.hub.data.examples import Example, Words
from xnnquant.hub.folder import TOKENIZER_FILE
from xnnquant.hub.pretrained import embedders
from xnnquant.hub.pretrained.checkpoints import Checkpoint
from xnnquant.hub.pretrained.model import LABELS_FILE, Around, Inputs, Kind, Pretrained, labels_of
from xnnquant.hub.pretrained.picture_outputs import class_advice
from xnnquant.hub.pretrained.sentences import SENTENCES
from xnnquant.hub.samples import shuffled

# These are rules of thumb.
_LONGEST_DEFAULT_CONTEXT = 512  # the program's memory grows with the square of its context
_MOST_TEXTS = 256
_MOST_TOKENS = 16_384  # in all of those
_FEWEST_TEXTS = 48  # however long they are
_PADDED_ONE_IN = 8
_PADDING = 3  # tokens


class _Scorer(Around):
    """`separator` is the token after which a pair's second text begins, if the model must be told of that."""

    def __init__(self, network: Any, separator: int | None) -> None:
        super().__init__(network)
        self.separator = separator

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        if self.separator is not None:
            inputs["token_type_ids"] = token_types(input_ids, self.separator) * attention_mask
        return self.network.forward(**inputs, return_dict=True).logits


def token_types(input_ids: Tensor, separator: int) -> Tensor:
    """0 up to the first separator and for that, and 1 after it."""
    is_separator = (input_ids == separator).long()
    return (is_separator.cumsum(1) - is_separator).clamp(max=1)


class TextModel(Pretrained):
    """Its texts go through the very tokenizer that the app gets."""

    pads_to_the_context = False  # for another quantizer's program, which may take only one length

    def __init__(self, checkpoint: Checkpoint, tokenizer: Any, context: int | None, has_pairs: bool) -> None:
        self.kind = checkpoint.kind
        if self.kind is Kind.EMBEDDING:
            embedder = embedders.load(checkpoint, tokenizer)
            network, tokenizer = embedder.encoder, embedder.tokenizer
            self.module = embedder.module
            self._prompt = embedder.prompt
        else:
            network = loading.load_model(checkpoint.model, [checkpoint.loader], self.kind.value)
            tokenizer = loading.load_tokenizer(tokenizer, network, checkpoint.model)
            self._prompt = ""
        network.config.use_cache = False
        if self.kind is Kind.TEXT_CLASSES:
            self.kind = _kind_of_a_head(network.config, has_pairs)
        self.labels = labels_of(network.config) if self.kind in (Kind.TEXT_CLASSES, Kind.TAGS) else []
        is_for_inference = any(label.lower().startswith("entail") for label in self.labels)
        may_take_pairs = self.kind not in (Kind.EMBEDDING, Kind.TAGS)
        self.takes_pairs = may_take_pairs and (has_pairs or is_for_inference or self.kind is Kind.RELEVANCE)
        self.context = _checked_context(context, network, tokenizer, self.takes_pairs)
        self._tokenizer = _for_the_app(tokenizer, self.context)
        self._padding_token = tokenizer.pad_token_id
        _require_tokens_of_the_model(self._tokenizer, network)
        if self.kind is not Kind.EMBEDDING:
            self.module = _Scorer(network, self._separator(tokenizer, network) if self.takes_pairs else None)
        length = Dim("length", min=1, max=self.context)
        self.dynamic_shapes = {"input_ids": {1: length}, "attention_mask": {1: length}}
        self.usage = [f"Before the call: {self._advice_before()}", f"After the call: {self._advice_after(network)}"]
        if self.kind is Kind.EMBEDDING:
            self.usage += embedder.notes

    def encode(self, source: Any) -> Any:
        """The tokenizer's `Encoding`."""
        if isinstance(source, Words):
            return self._tokenizer.encode(list(source), is_pretokenized=True)
        if isinstance(source, str):
            return self._tokenizer.encode(self._prompt + source)
        return self._tokenizer.encode(*source)

    def inputs(self, encoded: Any) -> Inputs:
        ids = torch.tensor([encoded.ids or [self._padding_token or 0]])
        inputs = ids, torch.ones_like(ids)
        return self._padded(inputs, self.context) if self.pads_to_the_context else inputs

    def example(self) -> Inputs:
        return self.inputs(self.encode(SENTENCES[:2] if self.takes_pairs else SENTENCES[0]))

    def samples(self, examples: Sequence[Example]) -> list[Inputs]:
        """A few are padded, so that the mask matters."""
        found: list[Inputs] = []
        tokens = 0
        for source in itertools.islice(self._sources(shuffled(examples)), _MOST_TEXTS):
            inputs = self.inputs(self.encode(source))
            is_padded = len(found) % _PADDED_ONE_IN == 1
            found.append(self._padded(inputs, inputs[0].shape[1] + _PADDING) if is_padded else inputs)
            tokens += inputs[0].numel()
            if tokens > _MOST_TOKENS and len(found) >= _FEWEST_TEXTS:
                break
        return found

    def _padded(self, inputs: Inputs, length: int) -> Inputs:
        ids, mask = inputs
        if self._padding_token is None:
            return inputs
        extra = min(length, self.context) - ids.shape[1]
        return functional.pad(ids, (0, extra), value=self._padding_token), functional.pad(mask, (0, extra))

    def files(self) -> Mapping[str, bytes]:
        return {**super().files(), TOKENIZER_FILE: self._tokenizer.to_str().encode()}

    def _sources(self, examples: Sequence[Example]) -> Iterator[Any]:
        """Pairs for a model that takes those, and otherwise single texts, whichever the examples are."""
        for position, example in enumerate(examples):
            source = example.source
            if example.is_pair and not self.takes_pairs:
                yield from source
            elif isinstance(source, str) and self.takes_pairs:
                # The first words of a text stand for a query that it answers, and another's for one that it does not.
                asked = examples[position - position % 2].source
                words = (asked if isinstance(asked, str) else source).split()
                yield " ".join(words[: len(words) // 3 + 1]), source
            else:
                yield source

    def _separator(self, tokenizer: Any, network: Any) -> int | None:
        """The program finds a pair's token types itself, so that an app cannot forget them."""
        pair = tokenizer(*SENTENCES[:2], return_tensors="pt")
        types = pair.get("token_type_ids")
        if types is None or not types.any() or "token_type_ids" not in inspect.signature(network.forward).parameters:
            return None
        separator = int(pair["input_ids"][0, types.argmax() - 1])
        if not torch.equal(token_types(pair["input_ids"], separator), types):
            raise ModelError(
                "This model's token types do not follow from its ids and one separator. Pass the model, with samples "
                "that have token_type_ids, to xnnquant.quantize."
            )
        return separator

    def _advice_before(self) -> str:
        text = "the two texts as one pair" if self.takes_pairs else "the text"
        if self.kind is Kind.RELEVANCE:
            text = "the query and the passage as one pair, or the one text that the model scores,"
        if self._prompt:
            text += f", after the prefix {self._prompt!r},"
        advice = (
            f"encode {text} with {TOKENIZER_FILE}, which adds the special tokens and cuts to {self.context}. Pass the "
            f"ids as int64 [1, length], and then a mask of ones of that type and shape. Any length from 1 to "
            f"{self.context} works, so no padding is needed. If you pad, give those places a mask of 0."
        )
        if getattr(self.module, "separator", None) is not None:
            advice += " The program finds the token types itself."
        return advice

    @torch.no_grad()
    def _advice_after(self, network: Any) -> str:
        try:
            output = self.module(*self.example())
        except Exception as error:  # each model has checks of its own
            raise ModelError(
                f"The model fails on ids and a mask alone. Use xnnquant.quantize. {summary(error, 200)}"
            ) from error
        if self.kind is Kind.TAGS:
            return (
                f"Output 0, float32 [1, length, {output.shape[2]}], has each token's logits. The largest is its tag, "
                f"and line i of {LABELS_FILE}, from 0, names tag i. A word has the tag of its first token."
            )
        if self.kind is Kind.RELEVANCE:
            meaning = "is a logit: the larger, the more relevant. A sigmoid gives a score from 0 to 1."
        elif self.kind is Kind.EMBEDDING:
            meaning = embedders.advice(self.module, output)
        else:
            meaning = class_advice(network.config)
        return f"Output 0, float32 {list(output.shape)}, {meaning}"


def _kind_of_a_head(config: Any, has_pairs: bool) -> Kind:
    """transformers has one class for all that score a whole text."""
    is_regression = getattr(config, "problem_type", None) == "regression"
    if config.num_labels == 1 and (has_pairs or not is_regression):
        return Kind.RELEVANCE
    return Kind.ESTIMATES if is_regression else Kind.TEXT_CLASSES


def _checked_context(context: object, network: Any, tokenizer: Any, takes_pairs: bool) -> int:
    most = _positions(network)
    if context is None:
        return min(tokenizer.model_max_length, most or _LONGEST_DEFAULT_CONTEXT, _LONGEST_DEFAULT_CONTEXT)
    least = tokenizer.num_special_tokens_to_add(takes_pairs) + 2
    if not isinstance(context, int) or isinstance(context, bool) or context < least:
        raise ConfigError(f"context={context!r} must be a whole number of tokens, and at least {least}.")
    if most and context > most:
        raise ConfigError(f"A context of {context} is more than the model's {most} positions. Ask for at most {most}.")
    return context


def _positions(network: Any) -> int | None:
    """Where padding has a position of its own, the tokens' begin after that."""
    for name, module in network.named_modules():
        if name.endswith("position_embeddings") and isinstance(module, nn.Embedding) and module.padding_idx is not None:
            return module.num_embeddings - module.padding_idx - 1
    most = getattr(network.config, "max_position_embeddings", 0)
    return most if most > 0 else None


def _for_the_app(tokenizer: Any, context: int) -> Any:
    """A checkpoint's own file may pad to a fixed length, and cut at another than the program's."""
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.no_padding()
    backend.enable_truncation(context, direction=tokenizer.truncation_side)
    return backend


def _require_tokens_of_the_model(tokenizer: Any, network: Any) -> None:
    largest = max(tokenizer.get_vocab(with_added_tokens=False).values())
    rows = getattr(network.config, "vocab_size", None)
    if rows and largest >= rows:
        raise ConfigError(f"The tokenizer has {largest + 1} tokens, and the model {rows}. Use the model's own.")
