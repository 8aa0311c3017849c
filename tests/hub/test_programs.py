"""Language models on the runtime: from the command line to ExecuTorch's own runner."""

import contextlib
import io
import json
import shutil

import pytest
import torch

from tests.hub.kit import (
    END_OF_TEXT,
    END_OF_TURN,
    TEMPLATE,
    byte_tokenizer,
    hide_the_runners,
    tiny_model,
    tokenizers,
    transformers,
)
from tests.kit import TARGETS, precisions, sqnr
from xnnquant import ConfigError, ProgramError, quantize_language_model
from xnnquant.cli import main
from xnnquant.hub.runner_check import verify_in_the_runner
from xnnquant.hub.text.generation import Generator
from xnnquant.hub.text.graphs import inputs_at, runner_calls
from xnnquant.hub.text.tokenizer import files_for_the_runner
from xnnquant.runtime.loading import LoadedMethod, profile
from xnnquant.runtime.summary import summarize
from xnnquant.runtime.targets.host import HOST, Turn

CONTEXT = 300  # more than a chunk
LONG = "All work and no play. " * 12


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The model, its folder as `xnnquant llm` wrote it, and what that printed."""
    torch.manual_seed(0)
    root, model = tmp_path_factory.mktemp("llm"), tiny_model()
    with torch.no_grad():  # it says only letters, which are whole characters
        model.lm_head.weight[:32] = model.lm_head.weight[90:] = 0
    model.save_pretrained(root / "model")
    byte_tokenizer().save_pretrained(root / "model")
    options = ["--context", str(CONTEXT), "--json", str(root / "out/report.json")]
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as log:
        assert main(["llm", str(root / "model"), "-o", str(root / "out"), *options]) == 0
    return model, root / "out", out.getvalue(), log.getvalue()


def test_the_command_writes_a_program_that_generates(built, capsys, tmp_path):
    model, folder, printed, log = built
    assert sorted(path.name for path in folder.iterdir()) == [
        "model.pte",
        "report.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "tokenizer_swift.json",
    ]

    # The report leads with the model's figures, and the log has one line for each stage.
    figures = json.loads((folder / "report.json").read_text())["language"]
    assert printed.startswith(f"KL {figures['kl']:.3f}, top-1 agreement")
    assert 0 < figures["kl"] < 0.05
    assert figures["cache_bytes"] == 2 * 2 * CONTEXT * 16 * 2
    assert figures["cache_bytes"] < figures["peak_bytes"] < 50e6
    stages = [line.partition(":")[0] for line in log.splitlines()]
    assert {
        "Loading",
        "Writing calibration text",
        "Rounding weights",
        "Lowering",
        "Verifying",
        "Trying the runner",
    } <= set(stages)
    assert len(stages) == len(set(stages))

    # Attention runs in the delegate, the cache is written in place, and the tied table is there once.
    program = (folder / "model.pte").read_bytes()
    summary = summarize(program)
    assert summary.operators_outside["aten::index_put_"] == 2
    assert not {"aten::bmm", "aten::_softmax", "aten::mean", "aten::copy_"} & summary.operators_outside.keys()
    assert summary.delegates <= 3
    assert len(program) < 0.55 * (64 * 64 * 3 + 64 * 128 * 3) + 264 * 64 + 40_000
    assert sum("Batch Matrix" in name for name, _ in profile(program, inputs_at(torch.tensor([1]), 5), runs=1)) == 2

    # A prefill in chunks, up to the last position, gives the float model's logits.
    generator, tokens = Generator.of_folder(folder), torch.randint(256, [CONTEXT])
    assert sqnr(model(tokens[None]).logits[0, -1], generator.logits(tokens, 0)) > 12
    calls = runner_calls(tokens, CONTEXT)
    assert calls[-1].inputs[1].item() + calls[-1].inputs[0].shape[1] == CONTEXT
    here, *elsewhere = (torch.cat([logits for (logits,) in target.run(program, calls)]) for target in TARGETS)
    assert all(sqnr(here, there) > 25 for there in elsewhere)

    # It streams, applies the chat template, and stops at the end of the context.
    pieces = []
    reply = generator.generate(LONG, None, pieces.append)
    assert len(pieces) == len(reply) == CONTEXT - len(LONG) - 3 + 1
    assert main(["generate", str(folder), LONG, "--max-new-tokens", "5"]) == 0
    assert capsys.readouterr().out == f"{reply[:5]}\n"
    with pytest.raises(ConfigError, match=f"from 1 to {CONTEXT}"):
        generator.generate(LONG * 2, 1, None)

    # ExecuTorch's own runner says the same.
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    assert LoadedMethod(program).constant("get_eos_ids") == [END_OF_TURN, END_OF_TEXT]
    runner, said = TextLLMRunner(str(folder / "model.pte"), str(folder / "tokenizer.json")), []
    runner.generate(
        f"<turn>{LONG}<end><turn>", GenerationConfig(echo=False, max_new_tokens=9, temperature=0), said.append
    )
    assert "".join(said) == reply[:9]

    # With its default settings it stops at the end of the cache, also in a later turn.
    runner.reset()
    for prompt, expected in ((f"<turn>{LONG}<end><turn>", f"{reply}<end>"), ("<end><turn>Go on", "<end><end>")):
        said.clear()
        runner.generate(prompt, GenerationConfig(echo=False, temperature=0), said.append)
        assert "".join(said) == expected
    assert "'<end><turn>{text}<end><turn>'" in printed

    # Apps read the template from the config, which transformers opens too.
    assert json.loads((folder / "tokenizer_config.json").read_text())["chat_template"] == TEMPLATE
    assert transformers.AutoTokenizer.from_pretrained(folder).eos_token_id == END_OF_TURN

    # A folder that is not whole is named.
    shutil.copy(folder / "model.pte", tmp_path)
    assert main(["generate", str(tmp_path), "Hi"]) == 1
    assert "tokenizer.json" in capsys.readouterr().err


def test_a_chat_has_a_system_prompt_turns_and_a_switch_for_thinking(built, monkeypatch):
    generator, fed = Generator.of_folder(built[1]), []
    generator.tokenizer.chat_template = TEMPLATE + "{% if enable_thinking is false %}plain{% endif %}"
    monkeypatch.setattr(Generator, "of_folder", lambda *_: generator)
    monkeypatch.setattr(generator, "greedy", lambda tokens, _: fed.append(generator.tokenizer.decode(tokens)) or [])
    assert main(["generate", "any", "Why?", "--after", "Hi", "Hello", "--system", "Be brief", "--no-thinking"]) == 0
    assert main(["generate", "any", "Hi"]) == 0
    turns = "<turn>Be brief<end><turn>Hi<end><turn>Hello<end><turn>Why?<end>"
    assert fed == [f"{turns}<turn>plain", "<turn>Hi<end><turn>"]
    with pytest.raises(ConfigError, match="role and content"):
        generator.generate(["Hi"], 1, None)
    generator.tokenizer.chat_template = None
    with pytest.raises(ConfigError, match="no chat template"):
        generator.generate("Hi", 1, None, system="Be brief")


def test_a_runner_that_reads_other_tokens_is_caught(built):
    program, content = (built[1] / "model.pte").read_bytes(), (built[1] / "tokenizer.json").read_text()
    other = json.dumps(json.loads(content) | {"normalizer": {"type": "Prepend", "prepend": "x"}})
    with pytest.raises(ProgramError, match="TextLLMRunner reads"):
        verify_in_the_runner(program, other, Generator(program, content))


def test_without_the_runner_its_calls_check_the_folder(built, monkeypatch):
    hide_the_runners(monkeypatch)
    monkeypatch.setattr(HOST, "chat", None)
    generator, content = Generator.of_folder(built[1]), (built[1] / "tokenizer.json").read_text()
    verify_in_the_runner(generator.program, content, generator)
    other = json.loads(content) | {"normalizer": {"type": "Replace", "pattern": {"String": "ferry"}, "content": "f"}}
    with pytest.raises(ProgramError, match="TextLLMRunner reads"):
        verify_in_the_runner(generator.program, json.dumps(other), generator)


def test_a_program_for_text_refuses_a_picture(built, capsys):
    assert main(["generate", str(built[1]), "Hi", "--image", "cat.jpg"]) == 1
    assert "takes no pictures" in capsys.readouterr().err


def test_the_runner_composes_accents_where_the_tokenizer_does(built):
    tokenizer, program = byte_tokenizer(), (built[1] / "model.pte").read_bytes()
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.NFC()
    chats = [[Turn("Café", 1)], [Turn("Cafe\u0301", 1)]]
    replies = HOST.chat(program, files_for_the_runner(tokenizer).json, chats)
    assert [reply.prompt_tokens for (reply,) in replies] == [len("Café".encode())] * 2


def test_a_checkpoints_folder_is_not_written_into(built, capsys):
    source = built[1].with_name("model")
    assert main(["llm", str(source), "-o", str(source)]) == 1
    assert "would be overwritten" in capsys.readouterr().err


@pytest.mark.slow
def test_a_size_is_spent_and_a_reply_ends_with_its_turn(tmp_path):
    model = tiny_model("gpt2", tie_word_embeddings=False)
    with torch.no_grad():
        model.transformer.ln_f.bias[0], model.lm_head.weight[END_OF_TURN, 0] = 20, 5
    result = quantize_language_model(model, byte_tokenizer(), max_bytes=(most := 110_000))
    found = [each for each in precisions(result._program.graphs["forward"]).values() if "int" in each]
    assert 0.8 * most < len(result.to_pte()) <= most
    assert any("int8" in each for each in found) and any("int4" in each for each in found)
    assert result.generate("Hi") == ""
    assert result._runner.context == 48
    assert result._runner.logits([1, 2], 0).argmax() == END_OF_TURN
