"""The manual's lines for React Native, and our `tokenizer_config.json`, against react-native-executorch from npm."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.hub import picture_families
from tests.hub.kit import END_OF_TEXT, END_OF_TURN, TEMPLATE, byte_tokenizer
from tests.test_docs import PAGES, blocks
from xnnquant.hub.text import chat, react_native
from xnnquant.hub.text.tokenizer import files_for_the_runner
from xnnquant.runtime.tokenizer import RunnerTokenizer

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(not (HERE / "node_modules").exists(), reason="run make test-react-native")

ASKING = "{% if add_generation_prompt %}<turn>{% endif %}"
TEMPLATES = {
    "plain": TEMPLATE,
    "with a BOS, as Gemma's": "{{ bos_token }}" + TEMPLATE,
    "after a line break": "\n{{ bos_token }}" + TEMPLATE,
    "with the EOS in its text": "{% for m in messages %}{{ '<turn>' + m.content + eos_token }}{% endfor %}" + ASKING,
    "closed by the EOS, as Phi-3's": TEMPLATE.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}"),
    "of parts, as SmolVLM's": picture_families.template(),
    "that changes earlier replies, as Qwen3's": TEMPLATE.replace(
        "{{ m.content }}", "{% if loop.last and m.role == 'assistant' %}Hm. {% endif %}{{ m.content }}"
    ),
}


def type_errors(sources, folder):
    (folder / "node_modules").symlink_to(HERE / "node_modules")
    names = [f"lines_{number}.ts" for number in range(len(sources))]
    for name, source in zip(names, sources, strict=True):
        (folder / name).write_text(source, encoding="utf-8")
    compiler = HERE / "node_modules/typescript/bin/tsc"
    options = ["--noEmit", "--strict", "--skipLibCheck", "--target", "es2022", "--module", "preserve"]
    done = subprocess.run(["node", compiler, *options, *names], cwd=folder, capture_output=True, text=True)
    assert not done.stderr
    return done.stdout


def test_the_manuals_lines_have_the_packages_types(tmp_path):
    sources = [block for page in PAGES for block in blocks(page, "ts")]
    (session,) = [source for source in sources if "createLLMChatSession" in source]
    misspelled = session.replace("tokenizerConfigPath", "configPath")
    errors = type_errors([misspelled, *sources], tmp_path)
    assert {line.partition("(")[0] for line in errors.splitlines() if "error" in line} == {"lines_0.ts"}, errors


@pytest.mark.parametrize("kind", TEMPLATES)
@pytest.mark.parametrize("end", [END_OF_TURN, END_OF_TEXT])
def test_the_session_sends_the_models_prompts_and_shows_no_end(kind, end, tmp_path):
    tokenizer = byte_tokenizer(TEMPLATES[kind])
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    files = files_for_the_runner(tokenizer, ends=[END_OF_TURN, END_OF_TEXT])
    (tmp_path / "config.json").write_text(files.config)
    notes = react_native.notes(tokenizer)
    assert bool(notes) == ("Qwen3" in kind)
    system = {"role": "system", "content": "Be brief."}
    script = {
        "questions": ["Why?", "And then?"],
        "pieces": ["So", ".", RunnerTokenizer(files.json).decode([end])],
        "options": {"initialMessages": [system], "resetOnTurn": any("resetOnTurn: true" in each for each in notes)},
    }
    command = ["node", HERE / "chat.js", tmp_path / "config.json", json.dumps(script)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    chats = chat.turns("Why?"), chat.turns("Why?", "So.", "And then?")
    prompts = [chat.render(tokenizer, [system, *turns], add_generation_prompt=True) for turns in chats]
    assert json.loads(done.stdout) == {"prompts": prompts, "shown": "So.So."}
