"""What a tokenizer knows beyond `tokenizer.json`: its chat template, and the tokens that start and end a text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from xnnquant.errors import ConfigError, summary
from xnnquant.hub.loading import import_transformers

Messages = Sequence[Mapping[str, Any]]
_SAME_DAY = "{% macro strftime_now(format) %}01 January 2025{% endmacro %}"
_REQUEST, _REPLY = "Greetings", "Indeed"


def turns(*contents: str) -> list[dict[str, Any]]:
    """The user's and the assistant's, in turn."""
    return [{"role": ("user", "assistant")[index % 2], "content": each} for index, each in enumerate(contents)]


def on_the_same_day(tokenizer: Any) -> dict[str, str]:
    """Options for `render` that keep today's date out of calibration text, and so out of the program's bytes."""
    return {"chat_template": _SAME_DAY + tokenizer.get_chat_template()} if tokenizer.chat_template else {}


def render(tokenizer: Any, messages: Messages, **options: Any) -> str:
    try:
        return tokenizer.apply_chat_template(_as_the_template_reads(tokenizer, messages), tokenize=False, **options)
    except Exception as error:
        raise ConfigError(
            "The tokenizer's chat template fails on these messages. Mend them or the template, or set that to None. "
            f"{summary(error)}"
        ) from error


def reads_plain_text(tokenizer: Any) -> bool:
    """The template of a model that takes pictures may read only lists of parts, and silently skip plain text."""
    try:
        return _REQUEST in tokenizer.apply_chat_template(turns(_REQUEST), tokenize=False)
    except Exception:  # Jinja passes any error on
        return False


def _as_the_template_reads(tokenizer: Any, messages: Messages) -> list[dict[str, Any]]:
    def in_parts(message: Mapping[str, Any]) -> dict[str, Any]:
        is_text = isinstance(content := message.get("content"), str)
        return {**message, "content": [{"type": "text", "text": content}] if is_text else content}

    reads_text = reads_plain_text(tokenizer)
    return [dict(message) if reads_text else in_parts(message) for message in messages]


def encode_prompt(tokenizer: Any, prompt: str | Messages, **options: Any) -> list[int]:
    """A string is a user's turn, if the model chats. The options go to its template."""
    if isinstance(prompt, str) and not tokenizer.chat_template:
        return first_tokens(tokenizer) + encode(tokenizer, prompt)
    messages = turns(prompt) if isinstance(prompt, str) else prompt
    return encode(tokenizer, render(tokenizer, messages, add_generation_prompt=True, **options))


def encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def first_tokens(tokenizer: Any) -> list[int]:
    """What transformers puts before any text: the BOS, if the tokenizer adds one."""
    found = tokenizer("a", return_special_tokens_mask=True)
    return found["input_ids"][: [*found["special_tokens_mask"], 0].index(0)]


def prompt_formats(tokenizer: Any, marker: str = _REQUEST) -> tuple[str, str]:
    """What an app sends a runner for the user's first turn, and for a later one, where `marker` is the user's text.

    The runner does not keep the token that ends a reply, so the later one starts with it.
    """
    if not tokenizer.chat_template:
        return "".join(tokenizer.convert_ids_to_tokens(first_tokens(tokenizer))) + marker, marker
    first, later = (
        render(tokenizer, messages, add_generation_prompt=True)
        for messages in (turns(marker), turns(_REQUEST, _REPLY, marker))
    )
    return first, later.rpartition(_REPLY)[2]


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """The special token that the template puts after a reply, which configs often lack, and the ends of a text."""
    found: list[Any] = []
    for source in (getattr(model, "generation_config", None), model.config.get_text_config(), tokenizer):
        named = getattr(source, "eos_token_id", None)
        found += named if isinstance(named, list | tuple) else [named]
    if tokenizer.chat_template:
        text = render(tokenizer, turns(_REQUEST, _REPLY))
        after, added = (
            encode(tokenizer, text.rpartition(_REPLY)[2] if _REPLY in text else ""),
            tokenizer.added_tokens_decoder,
        )
        found[:0] = [
            token for token in after if token in added and token != tokenizer.unk_token_id and str(added[token]).strip()
        ][:1]
    known = model.get_input_embeddings().num_embeddings
    return [token for token in dict.fromkeys(found) if token is not None and 0 <= token < known]


def describe_chat(tokenizer: Any) -> dict[str, Any]:
    """The template and the special tokens, under the names that `tokenizer_config.json` has for them."""
    special = {name: str(token) for name, token in tokenizer.special_tokens_map.items() if not isinstance(token, list)}
    return ({"chat_template": tokenizer.get_chat_template()} if tokenizer.chat_template else {}) | special


def restore_tokenizer(tokenizer_json: str, chat: str | None) -> Any:
    transformers = import_transformers()
    from tokenizers import Tokenizer

    known = {name: item for name, item in json.loads(chat or "{}").items() if name.endswith(("_token", "_template"))}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(tokenizer_json), **known)
