"""What a tokenizer knows beyond `tokenizer.json`: its chat template, and the tokens that end a turn."""

import json
from typing import Any

from xnnquant.errors import ConfigError, summary
from xnnquant.tasks.loading import import_transformers

_REPLY = "Indeed"


def encode_prompt(tokenizer: Any, prompt: str) -> list[int]:
    """As a user's turn, if the model chats."""
    if not tokenizer.chat_template:
        return tokenizer(prompt, verbose=False)["input_ids"]
    text = _render(tokenizer, [{"role": "user", "content": prompt}], add_generation_prompt=True)
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _render(tokenizer: Any, turns: list[dict[str, str]], **options: bool) -> str:
    try:
        return tokenizer.apply_chat_template(turns, tokenize=False, **options)
    except Exception as error:
        raise ConfigError(
            f"The tokenizer's chat template fails. Mend it, or set it to None. {summary(error)}"
        ) from error


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """The ends of a text, and the special token that the template puts after a reply, which configs often lack."""
    found: list[Any] = []
    for source in (getattr(model, "generation_config", None), model.config.get_text_config(), tokenizer):
        named = getattr(source, "eos_token_id", None)
        found += named if isinstance(named, list | tuple) else [named]
    if tokenizer.chat_template:
        text = _render(tokenizer, [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _REPLY}])
        after = tokenizer(text.rpartition(_REPLY)[2] if _REPLY in text else "", add_special_tokens=False)["input_ids"]
        added = tokenizer.added_tokens_decoder
        found += [
            token for token in after if token in added and token != tokenizer.unk_token_id and str(added[token]).strip()
        ][:1]
    known = model.get_input_embeddings().num_embeddings
    return [token for token in dict.fromkeys(found) if token is not None and 0 <= token < known]


def describe_chat(tokenizer: Any) -> str:
    """As JSON, for a constant method of the program."""
    special = {name: str(token) for name, token in tokenizer.special_tokens_map.items() if not isinstance(token, list)}
    return json.dumps({"chat_template": tokenizer.chat_template, **special})


def restore_tokenizer(tokenizer_json: str, chat: str | None) -> Any:
    transformers = import_transformers()
    from tokenizers import Tokenizer

    known = {name: item for name, item in json.loads(chat or "{}").items() if name.endswith(("_token", "_template"))}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(tokenizer_json), **known)
