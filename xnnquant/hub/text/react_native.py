"""`tokenizer_config.json`, as the chat session of react-native-executorch 0.10 reads it.

That session gives the template only `messages`, each with plain text, `tools` and `add_generation_prompt`. So the
template here starts by setting all else that transformers would give it. The session hides only `eos_token`, and it
sends the runner only what each new message adds to the text so far.
"""

import json
from itertools import pairwise
from typing import Any

from xnnquant.errors import ConfigError
from xnnquant.hub.text import chat

_TEXT_AS_PARTS = (
    "{% set converted = namespace(messages=[]) %}{% for each in messages %}"
    "{% if each.content is string and not each.tool_calls %}"
    "{% set parts = [{'type': 'text', 'text': each.content}] %}"
    "{% set converted.messages = converted.messages + [{'role': each.role, 'content': parts}] %}"
    "{% else %}{% set converted.messages = converted.messages + [each] %}{% endif %}"
    "{% endfor %}{% set messages = converted.messages %}"
)
_CHAT = chat.turns("Greetings", "Indeed", "Why", "Because")
_WITHOUT_EOS = {"eos_token": ""}
_RESET = "In React Native, pass resetOnTurn: true, since this chat template changes earlier turns as the chat goes on."
_NO_SESSION = "React Native's chat session refuses this chat template, whose text for a turn changes with its reply."


def tokenizer_config(tokenizer: Any, end: str | None) -> dict[str, Any]:
    """`end` is the text that the runner gives at the end of a reply."""
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **chat.describe_chat(tokenizer)}
    if not tokenizer.chat_template:
        return config
    tokens = {name: text for name, text in config.items() if name.endswith("_token")} | _changed_tokens(tokenizer)
    template = config["chat_template"]
    used = {name: text for name, text in tokens.items() if name in template}
    opening = "".join(f"{{% set {name} = {json.dumps(text, ensure_ascii=False)} %}}" for name, text in used.items())
    if not chat.reads_plain_text(tokenizer):
        opening += _TEXT_AS_PARTS
    if opening and template.startswith("\n"):  # Jinja drops one line break after a block
        opening += "\n"
    config["chat_template"] = opening + template
    if end:
        config["eos_token"] = end
    return config


def notes(tokenizer: Any) -> list[str]:
    if not tokenizer.chat_template:
        return []
    steps = _steps(tokenizer, _changed_tokens(tokenizer))
    if not all(steps[::2]):
        return [_NO_SESSION]
    return [] if all(steps) else [_RESET]


def _changed_tokens(tokenizer: Any) -> dict[str, str]:
    """A template may close any chat that asks for no reply with the EOS. The session could then add nothing to it."""
    if all(_steps(tokenizer, {})) or not all(_steps(tokenizer, _WITHOUT_EOS)):
        return {}
    asking = _CHAT[:-1]
    own = chat.render(tokenizer, asking, add_generation_prompt=True)
    is_unchanged = chat.render(tokenizer, asking, add_generation_prompt=True, **_WITHOUT_EOS) == own
    return _WITHOUT_EOS if is_unchanged else {}


def _steps(tokenizer: Any, tokens: dict[str, str]) -> list[bool]:
    """For each message after the first, whether the text so far stays as it was. Replies have the even places."""
    try:
        texts = [chat.render(tokenizer, _CHAT[:count], **tokens) for count in range(1, len(_CHAT) + 1)]
    except ConfigError:  # which must not keep the model from other apps
        return [False]
    return [later.startswith(earlier) for earlier, later in pairwise(texts)]
