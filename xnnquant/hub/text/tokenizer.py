"""A `tokenizer.json` that gives the same tokens and text in ExecuTorch's runners as the model's does in transformers.

The runners know only a few of the steps that such a file can name, and get some of those wrong. So the file is written
again in the steps that they do right, and then tried in their own code.
"""

import functools
import itertools
import json
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from xnnquant.errors import ConfigError
from xnnquant.hub.folder import SWIFT_TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from xnnquant.hub.text import chat, react_native
from xnnquant.runtime.tokenizer import RunnerTokenizer

TokenizerStep = dict[str, Any]

PROBES = (
    "The ferry isn't late: it's 7:45, and 12,000 people (I'M told) wait...  Really?!",
    'def area(r):\n\tif r <= 0.5e-3:\n        return {"a": [1, 22, 333]}  # none\r\n\n    x_y **= 2 ',
    "Café, naïve, Straße, señor, Việt Nam, İstanbul, ½ and 3²",
    "Привет, мир! 你好。日本語のテキスト 한국어 مرحبا नमस्ते २०२४ 🙂",
)
_MARKER = "Greetings"
_PUNCTUATION = r"[\p{P}!-/:-@\[-`{-~]"
_KNOWN = {
    "normalizer": {"Prepend", "Replace"},
    "pre_tokenizer": {"ByteLevel", "Digits", "Split"},
    "decoder": {"ByteFallback", "ByteLevel", "Fuse", "Replace"},
}
_LISTS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "decoder": "decoders"}
_NFC = {"type": "NFC"}
_ONLY_CHATS = "The tokenizer is exact for prompts in the chat format. Other text may start with another token."


@dataclass(frozen=True)
class TokenizerFiles:
    json: str
    swift_json: str
    config: str
    notes: tuple[str, ...]

    def by_name(self) -> dict[str, bytes]:
        return {
            TOKENIZER_FILE: self.json.encode(),
            SWIFT_TOKENIZER_FILE: self.swift_json.encode(),
            TOKENIZER_CONFIG_FILE: self.config.encode(),
        }


def files_for_the_runner(
    tokenizer: Any, formats: Sequence[Callable[[str], str]] = (), ends: Sequence[int] = ()
) -> TokenizerFiles:
    """Raises a ConfigError that names the step, where the runner has none that is equal.

    Args:
        formats: Further ways in which an app makes a prompt of a user's text.
        ends: The tokens at which the runner stops. A chat's all get the first one's text, so an app hides only that.
    """
    original = json.loads(tokenizer.backend_tokenizer.to_str())
    chats = _chats(tokenizer) + [each(probe) for each in formats for probe in PROBES]
    faults, usable = [], []
    for form in _equal_forms(tokenizer, original, [each(_MARKER) for each in formats]):
        try:
            runner = RunnerTokenizer(json.dumps(form))
            in_chats, in_texts = (_difference(tokenizer, runner, texts) for texts in (chats, PROBES))
        except RuntimeError:
            in_chats = in_texts = "It fails there."
        faults.append(in_chats or in_texts)
        if not faults[-1] or (chats and not in_chats):
            usable.append(form)
        if not faults[-1]:
            break
    if not usable:
        steps = [step["type"] for part in _LISTS for step in _steps(original, part)]
        raise _refusal(f"reads its steps, {', '.join(steps)}, in another way. {faults[0]}")
    is_exact = not faults[-1]
    form = usable[-1] if is_exact else usable[0]
    notes = [] if is_exact else [_ONLY_CHATS]
    if _NFC in _steps(original, "normalizer"):
        form |= _part("normalizer", [*_compositions(), *_steps(form, "normalizer")])
    added = tokenizer.added_tokens_decoder
    end_texts = [str(added[token]) for token in ends if token in added] if tokenizer.chat_template else []
    if len(end_texts) > 1:
        renaming = [_replace(text, end_texts[0], "String") for text in end_texts[1:] if text not in end_texts[0]]
        form |= _part("decoder", [*renaming, *_steps(form, "decoder")])
    config = react_native.tokenizer_config(tokenizer, next(iter(end_texts), None))
    return TokenizerFiles(
        json=json.dumps(form, ensure_ascii=False),
        swift_json=json.dumps(_with_escaped_bytes(form), ensure_ascii=False),
        config=json.dumps(config, indent=1),
        notes=tuple(notes),
    )


@functools.cache
def _compositions() -> tuple[TokenizerStep, ...]:
    """NFC as one step for each letter and mark that it joins, since the runners before 1.6 drop all accents at NFC.

    Text in that form has no such pair. These leave out what only mends rare spellings: Korean in single jamo, marks in
    the wrong order, and duplicates of a character.
    """
    pairs = {}
    for character in map(chr, range(sys.maxunicode + 1)):
        codes = unicodedata.decomposition(character).split()
        if len(codes) == 2 and not codes[0].startswith("<") and unicodedata.is_normalized("NFC", character):
            pairs[character] = "".join(chr(int(code, 16)) for code in codes)
    fewest_marks_first = sorted(pairs, key=lambda character: len(unicodedata.normalize("NFD", character)))
    return tuple(_replace(pairs[character], character, "String") for character in fewest_marks_first)


def _with_escaped_bytes(form: TokenizerStep) -> TokenizerStep:
    """The same tokenizer, which writes bytes as URLs do. Swift's runner loses a token that is a part of a character."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    steps = _steps(form, "decoder")
    kinds = [step["type"] for step in steps]
    place = next((index for index, kind in enumerate(kinds) if kind in ("ByteLevel", "ByteFallback")), len(steps))
    letters = bytes_to_unicode() if "ByteLevel" in kinds else {byte: f"<0x{byte:02X}>" for byte in range(256)}
    escaped = {"%": "%25"} | {letters[byte]: f"%{byte:02X}" for byte in (ord("%"), *range(128, 256))}
    escaping = [_replace(text, escape, "String") for text, escape in escaped.items()]
    return form | _part("decoder", [*steps[:place], *escaping, *steps[place:]])


def _refusal(cause: str) -> ConfigError:
    return ConfigError(
        f"An app could not use this tokenizer: ExecuTorch's runner {cause} Pass a tokenizer without that, if the "
        "model has one."
    )


def _chats(tokenizer: Any) -> list[str]:
    """A whole chat, and what an app sends for a later turn."""
    if not tokenizer.chat_template:
        return []
    whole = chat.render(tokenizer, chat.turns(*PROBES, PROBES[0]), add_generation_prompt=True)
    return [whole, *(chat.prompt_formats(tokenizer, probe)[0] for probe in PROBES)]


def _difference(tokenizer: Any, runner: RunnerTokenizer, texts: Sequence[str]) -> str | None:
    """Of the two readers, on the first text that shows one. A streamed text keeps the space before its first word."""
    for text in texts:
        expected, found = chat.encode(tokenizer, text), runner.encode(text)
        if found != expected:
            start = next(index for index, (a, b) in enumerate(itertools.zip_longest(found, expected)) if a != b)
            ours, theirs = (tokenizer.convert_ids_to_tokens(each[start : start + 3]) for each in (found, expected))
            return f"It gives the tokens {ours}, where transformers gives {theirs}."
        written, wanted = runner.decode(expected), tokenizer.backend_tokenizer.decode(expected, False)
        if wanted not in (written, written.removeprefix(" ")):
            return f"It writes {written[:40]!r}, where transformers writes {wanted[:40]!r}."
    return None


def _equal_forms(tokenizer: Any, original: TokenizerStep, prompts: list[str]) -> Iterator[TokenizerStep]:
    """There are several where transformers treats a piece of text by what comes before it, which the runner cannot."""
    if (model := original["model"]["type"]) != "BPE":
        raise _refusal(f"knows only BPE, and this is a {model} tokenizer.")
    splits = _steps(original, "pre_tokenizer")
    metaspace = next((step for step in splits if step["type"] == "Metaspace"), None)
    normalizers = [step for step in _steps(original, "normalizer") if step != _NFC]
    shared = {"truncation": None, "padding": None, "post_processor": _first_tokens(tokenizer)}
    shared |= _part("pre_tokenizer", [each for step in splits for each in _pre_tokenizers(step)])
    shared |= _part("decoder", [each for step in _steps(original, "decoder") for each in _decoders(step)])
    for stripping in _strippings(original["added_tokens"]):
        for spacing in _spacings(tokenizer, metaspace, prompts) if metaspace else [[]]:
            yield original | shared | _part("normalizer", [*stripping, *normalizers, *spacing])


def _steps(content: TokenizerStep, part: str) -> list[TokenizerStep]:
    if not (step := content.get(part)):
        return []
    return (
        [each for inner in step[_LISTS[part]] for each in _steps({part: inner}, part)]
        if _LISTS[part] in step
        else [step]
    )


def _part(part: str, steps: list[TokenizerStep]) -> TokenizerStep:
    if unknown := [step["type"] for step in steps if step["type"] not in _KNOWN[part]]:
        raise _refusal(f"lacks its {part.replace('_', '-')} {unknown[0]}, and has no step that is equal.")
    return {part: {"type": "Sequence", _LISTS[part]: steps} if len(steps) > 1 else next(iter(steps), None)}


def _replace(pattern: str, content: str, kind: str = "Regex") -> TokenizerStep:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _strippings(added_tokens: list[TokenizerStep]) -> Iterator[list[TokenizerStep]]:
    """An added token may take in the white space beside it. The runner normalizes the text between such tokens."""
    yield []
    sides = [
        pattern for side, pattern in (("rstrip", r"\A\s+"), ("lstrip", r"\s+\z")) if any(t[side] for t in added_tokens)
    ]
    for count in range(1, len(sides) + 1):
        yield from ([_replace(pattern, "") for pattern in chosen] for chosen in itertools.combinations(sides, count))


def _spacings(tokenizer: Any, metaspace: TokenizerStep, prompts: list[str]) -> Iterator[list[TokenizerStep]]:
    """Metaspace writes a mark for each space, and puts one before each piece of text, or only before the first."""
    mark, scheme = metaspace["replacement"], metaspace["prepend_scheme"]
    never = [_replace(" ", mark, "String")]
    always = [*never, {"type": "Prepend", "prepend": mark}, _replace(rf"\A{mark}{mark}", mark)]
    if scheme != "never":
        yield always
    if scheme == "first" and tokenizer.chat_template and all(openings := _openings(tokenizer, prompts)):
        later = "|".join(re.sub(r"[][\\^$.|?*+(){}]", r"\\\g<0>", each.replace(" ", mark)) for each in openings)
        yield [*always, _replace(rf"\A{mark}(?={later})", "")]
    if scheme != "always":
        yield never


def _openings(tokenizer: Any, prompts: list[str]) -> list[str]:
    """What the template itself writes after an added token. One is empty if the user's text comes straight after."""
    texts = chat.render(tokenizer, chat.turns(*[_MARKER] * 3), add_generation_prompt=True), *prompts
    added = "|".join(re.escape(str(token)) for token in tokenizer.added_tokens_decoder.values())
    pieces = (piece for text in texts for piece in re.split(added, text)[1:] if piece and not piece.startswith(" "))
    return sorted(
        {piece.partition(_MARKER)[0].rstrip(" ").partition("\n")[0] or piece[:1].strip(_MARKER) for piece in pieces}
    )


def _pre_tokenizers(step: TokenizerStep) -> list[TokenizerStep]:
    if step["type"] == "Metaspace":
        mark = step["replacement"]
        return [_isolating(f"{mark}[^{mark}]*")] if step["split"] else []
    if step["type"] == "Punctuation" and step["behavior"] in ("Isolated", "Contiguous"):
        return [_isolating(f"{_PUNCTUATION}+" if step["behavior"] == "Contiguous" else _PUNCTUATION)]
    if step["type"] == "Split" and step["behavior"] == "Isolated" and "Regex" in step["pattern"]:
        return [_isolating(step["pattern"]["Regex"])]
    return [step]


def _isolating(pattern: str) -> TokenizerStep:
    """The runner drops what lies between the matches, so a pattern that leaves anything must match that too."""
    from tokenizers import Regex, pre_tokenizers

    if pre_tokenizers.Split(Regex(pattern), "removed").pre_tokenize_str("".join([*PROBES, *map(chr, range(0x400))])):
        pattern = rf"(?:{pattern})|(?:(?!{pattern})[\s\S])+"
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _decoders(step: TokenizerStep) -> list[TokenizerStep]:
    """The runner decodes each token alone, so what strips the start of a text would strip every word."""
    if step["type"] == "Metaspace":
        return [_replace(step["replacement"], " ", "String")]
    return [] if step["type"] == "Strip" else [step]


def _first_tokens(tokenizer: Any) -> TokenizerStep | None:
    """The step that adds the BOS, which the runner takes where the app sets `num_bos`."""
    ids = chat.first_tokens(tokenizer)
    start, text = (
        [{"SpecialToken": {"id": "start", "type_id": 0}}],
        [{"Sequence": {"id": n, "type_id": 0}} for n in "AB"],
    )
    special = {"start": {"id": "start", "ids": ids, "tokens": tokenizer.convert_ids_to_tokens(ids)}}
    step = {"type": "TemplateProcessing", "single": start + text[:1], "pair": start + text, "special_tokens": special}
    return step if ids else None
