"""Texts for a model that was given none: queries, messages, notices and prose, of many lengths."""

from importlib import resources

from xnnquant.hub.data.examples import Example

SENTENCES = tuple(resources.files(__package__).joinpath("sentences.txt").read_text(encoding="utf-8").splitlines())
BUILT_IN = [Example(text, "A built-in sentence") for text in SENTENCES]
NOTE_ON_THE_BUILT_IN = (
    f"No texts were given, so xnnquant used its {len(SENTENCES)} built-in sentences and passages, most of them "
    "English. Your own show better how the program does in your app."
)
