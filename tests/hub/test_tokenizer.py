"""Tokenizers of each kind, in the code of ExecuTorch's runners, on text that the package's own check has not seen."""

import json
import unicodedata
import urllib.parse

import pytest
from pytorch_tokenizers import CppHFTokenizer

from tests.hub.kit import END_OF_TEXT, END_OF_TURN, TEMPLATE, TEXT, byte_tokenizer, tokenizers, transformers
from xnnquant import ConfigError
from xnnquant.hub.text import chat, notes
from xnnquant.hub.text.tokenizer import files_for_the_runner
from xnnquant.runtime.tokenizer import RunnerTokenizer

splits, normalizers = tokenizers.pre_tokenizers, tokenizers.normalizers
UNSEEN = ["The lazy fox, twice!", "return (x)**2;  # dog\n\n", "Où est l'été? Ελλάδα 東京 🦊", "the 1234567 dogs"]
INSTRUCTIONS = (
    "{% for m in messages %}{% if m.role == 'user' %}<s>[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)
ROLES = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}</s>\n{% endfor %}"


def llama_2(template=None, **options):
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = splits.Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    core.train_from_iterator([*TEXT, "[INST] <|user|>"], tokenizers.trainers.BpeTrainer(special_tokens=reserved))
    merges = [tuple(pair) for pair in json.loads(core.to_str())["model"]["merges"]]
    return transformers.LlamaTokenizer(core.get_vocab(), merges, add_bos_token=True, chat_template=template, **options)


def byte_level(*before, normalizer=None):
    tokenizer = byte_tokenizer()
    core = tokenizer.backend_tokenizer
    core.pre_tokenizer = splits.Sequence([*before, splits.ByteLevel(add_prefix_space=False, use_regex=False)])
    core.normalizer = normalizer
    return tokenizer.train_new_from_iterator([*TEXT, *UNSEEN], 400, show_progress=False)


def stripping():
    tokenizer = byte_tokenizer(TEMPLATE.replace("<turn>", "<|role|>\n"))
    tokenizer.add_tokens(tokenizers.AddedToken("<|role|>", rstrip=True, special=True))
    return tokenizer


def padded():
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(4)
    return tokenizer


KINDS = {
    "Llama 2": llama_2,
    "Llama 2, instructions": lambda: llama_2(INSTRUCTIONS),
    "Llama 2, roles in plain text": lambda: llama_2(ROLES),
    "Llama 2, legacy": lambda: llama_2(INSTRUCTIONS, legacy=True),
    "punctuation": lambda: byte_level(splits.Punctuation("contiguous"), splits.Digits()),
    "a pattern with gaps": lambda: byte_level(splits.Split(tokenizers.Regex(r"\p{N}{1,3}"), "isolated")),
    "tokens that strip": stripping,
    "truncation": padded,
    "NFC": lambda: byte_level(normalizer=normalizers.NFC()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_runner_reads_and_writes_as_transformers_does(kind):
    tokenizer = KINDS[kind]()
    content = files_for_the_runner(tokenizer).json
    runner, restored = RunnerTokenizer(content), chat.restore_tokenizer(content, None)
    chats = [chat.render(tokenizer, chat.turns(*UNSEEN))] if tokenizer.chat_template else []
    for text in UNSEEN + chats:
        expected = tokenizer(text, add_special_tokens=False)["input_ids"]
        assert runner.encode(text) == chat.encode(restored, text) == expected
        assert runner.decode(expected).strip() == tokenizer.decode(expected).strip()


def test_a_base_models_first_token_arrives_both_ways_that_the_report_names(tmp_path):
    tokenizer, runner = llama_2(), CppHFTokenizer()
    (path := tmp_path / "tokenizer.json").write_text(files_for_the_runner(tokenizer).json)
    runner.load(str(path))
    assert notes.on_prompts(tokenizer)[0].endswith("Set num_bos=1 for the first prompt, or send it as '<s>{text}'.")
    assert runner.encode("The fox", 1, 0) == runner.encode("<s>The fox", 0, 0) == tokenizer("The fox")["input_ids"]


def test_letters_and_their_marks_are_joined_without_the_step_nfc():
    """That step drops all accents in the runners before 1.6."""
    tokenizer = KINDS["NFC"]()
    content = files_for_the_runner(tokenizer).json
    assert "NFC" not in content
    text = unicodedata.normalize("NFD", "Café, Việt Nam, ἄνθρωπος, йод, がぎ")
    assert RunnerTokenizer(content).encode(text) == chat.encode(tokenizer, text)


@pytest.mark.parametrize("make", [byte_tokenizer, llama_2])
def test_each_piece_for_swift_is_whole_text_and_they_add_up(make):
    text = "100% of %41, é, 日本語 and 🙂"
    tokenizer = make()
    runner = RunnerTokenizer(files_for_the_runner(tokenizer).swift_json)
    tokens = runner.encode(text)
    assert tokens == chat.encode(tokenizer, text)
    pieces = [runner.decode([token]) for token in tokens]
    assert "\ufffd" not in "".join(pieces)
    assert urllib.parse.unquote("".join(pieces), errors="strict").lstrip() == text


def test_all_ends_of_a_chat_have_the_text_that_react_native_hides():
    files = files_for_the_runner(byte_tokenizer(), ends=[END_OF_TURN, END_OF_TEXT])
    assert json.loads(files.config)["eos_token"] == "<end>"
    assert RunnerTokenizer(files.json).decode([END_OF_TURN, END_OF_TEXT]) == "<end><end>"


def word_pieces():
    core = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[UNK]": 0}))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize(
    ("make", "step"),
    [
        (lambda: byte_level(normalizer=normalizers.NFKC()), "normalizer NFKC"),
        (lambda: byte_level(splits.Whitespace()), "pre-tokenizer Whitespace"),
        (lambda: byte_level(splits.Split(" ", "merged_with_next")), "its steps, Split, ByteLevel"),
        (word_pieces, "WordPiece"),
    ],
)
def test_a_step_without_an_equal_is_named(make, step):
    with pytest.raises(ConfigError, match=step):
        files_for_the_runner(make())
