"""Models that take pictures: from the command line to ExecuTorch's `MultimodalRunner`."""

import contextlib
import copy
import io
import json

import pytest
import torch
from packaging.version import Version

import xnnquant
from tests.hub import picture_families as families
from tests.hub.kit import byte_tokenizer, hide_the_runners, saved, tiny_model
from tests.hub.test_tokenizer import llama_2
from tests.kit import assert_same_state, sqnr
from xnnquant import ConfigError, ModelError, ProgramError, quantize_language_model
from xnnquant.cli import main
from xnnquant.hub.runner_check import verify_in_the_runner
from xnnquant.hub.text.generation import Generator
from xnnquant.hub.vision import chats, drawing
from xnnquant.hub.vision.pictures import CROP
from xnnquant.hub.vision.runner import PictureGenerator
from xnnquant.runtime import stack
from xnnquant.runtime.targets import HOST

pytestmark = pytest.mark.skipif(not stack.executorch_at_least("1.6"), reason="pictures need executorch 1.6")

CONTEXT = 300  # more than a chunk
VICUNA = (
    "{% for m in messages %}{{ m.role | upper }}: {% for p in m.content %}"
    "{{ p.text + ' ' if p.type == 'text' else '<image>\n' }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def photo(number=40):
    return drawing.draw(number).resize((families.SIDE, families.SIDE))


def own_inputs(processor, pictures, text):
    turn = {"role": "user", "content": [*[{"type": "image"}] * len(pictures), {"type": "text", "text": text}]}
    prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
    options = {"do_image_splitting": False} if hasattr(processor.image_processor, "do_image_splitting") else {}
    return processor(text=[prompt], images=[pictures], do_resize=False, return_tensors="pt", **options)


@torch.no_grad()
def require_the_models_answers(generator, model, processor, least_db):
    """With two pictures that it has not seen. The runner must say what the logits do."""
    inputs = own_inputs(processor, pictures := [photo(40), photo(41)], "Which is it?")
    prompt = generator._encode("Which is it?", pictures, {})
    assert prompt.tokens == inputs.input_ids[0].tolist()
    parts = generator.layout.parts(prompt.tokens, prompt.pictures, generator.chunk)
    expected = model(**inputs).logits[0, -1]
    assert sqnr(expected, generator.feed(parts)) > least_db
    others = generator.layout.parts(prompt.tokens, [255 - each for each in prompt.pictures], generator.chunk)
    assert sqnr(expected, generator.feed(others)) < least_db
    tokens = [token for _, token in zip(range(8), generator.greedy_after(prompt, 0), strict=False)]
    said = generator.generate("Which is it?", 8, None, image=pictures)
    assert said.strip() == generator.tokenizer.decode(tokens).strip() != ""


def run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as log:
        return main(list(map(str, arguments))), out.getvalue(), log.getvalue()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The model, its processor, its folder as `xnnquant llm --images` wrote it, and what that printed."""
    torch.manual_seed(0)
    root, (model, processor) = tmp_path_factory.mktemp("pictures"), families.smolvlm("idefics3")
    source, options = saved(root / "model", model, processor), ["--context", CONTEXT, "--json", root / "report.json"]
    status, printed, log = run("llm", source, "--images", "-o", root / "out", *options)
    assert status == 0, log
    return model, processor, root / "out", printed


def test_the_command_writes_a_folder_that_answers_as_the_model_does(built):
    model, processor, folder, printed = built
    assert {path.name for path in folder.iterdir()} == {
        "model.pte",
        "tokenizer.json",
        "tokenizer_config.json",
        "tokenizer_swift.json",
    }
    report = json.loads((folder.parent / "report.json").read_text())
    precisions, figures = {each["precision"] for each in report["layers"]}, report["language"]
    assert any("int8" in each for each in precisions)
    assert not any("int4" in each for each in precisions)
    assert 0 < figures["kl"] <= 1e-4
    assert 0 < figures["cache_bytes"] < figures["peak_bytes"]
    assert (figures["pictures"]["tokens"], figures["pictures"]["are_drawn"]) == (16, True)
    assert figures["pictures"]["seconds_to_first_token"] > 0
    assert "Send '<turn><fake_token_around_image><global-img>', then the picture, stretched to 32 x 32" in printed
    require_the_models_answers(Generator.of_folder(folder, PictureGenerator), model, processor, 25)


def test_generate_takes_a_file_of_any_size_or_none(built, tmp_path):
    generator = Generator.of_folder(folder := built[2], PictureGenerator)
    (wide := drawing.draw(3).resize((700, 90))).save(tmp_path / "wide.png")
    for image, flags in ((wide, ["--image", tmp_path / "wide.png"]), (None, [])):
        said = generator.generate("Hi", 12, None, image=image)
        assert said
        assert run("generate", folder, "Hi", "--max-new-tokens", 12, *flags)[:2] == (0, f"{said}\n")
    # A prompt may be longer than one call, and a reply stops at the end of the context.
    assert 0 < len(generator.generate("a" * 270, None, None, image=wide)) <= CONTEXT - 270 - 16


def test_generate_names_what_is_wrong(built, tmp_path):
    (tmp_path / "empty.jpg").touch()
    photo().save(tmp_path / "good.png")
    cases = {
        "empty.jpg is empty": ["Hi", "--image", tmp_path / "empty.jpg"],
        "marks a picture that it was not given": ["<image> Hi"],
        "with 16 for each picture": ["a" * (CONTEXT - 16), "--image", tmp_path / "good.png"],
    }
    for cause, arguments in cases.items():
        status, printed, log = run("generate", built[2], *arguments)
        assert (status, printed, len(log.splitlines())) == (1, "", 1)
        assert cause in log


def test_a_tokenizer_that_the_runner_reads_otherwise_is_caught(built):
    generator, content = Generator.of_folder(built[2], PictureGenerator), (built[2] / "tokenizer.json").read_text()
    program, picture = (built[2] / "model.pte").read_bytes(), generator.frame.around(photo())
    other = json.loads(content) | {"normalizer": {"type": "Replace", "pattern": {"String": "ferry"}, "content": "f"}}
    with pytest.raises(ProgramError, match=r"MultimodalRunner reads .*\[picture\]"):
        verify_in_the_runner(program, json.dumps(other), generator, picture)


def test_without_the_runner_its_calls_check_the_folder_and_answer(built, monkeypatch):
    said = Generator.of_folder(built[2], PictureGenerator).generate("Hi", 12, None, image=photo())
    hide_the_runners(monkeypatch)
    monkeypatch.setattr(HOST, "chat", None)
    generator, content = Generator.of_folder(built[2], PictureGenerator), (built[2] / "tokenizer.json").read_text()
    assert generator.generate("Hi", 12, None, image=photo()) == said
    verify_in_the_runner(generator.program, content, generator, generator.frame.around(photo()))


def llava_with_llama_2():
    """Its tokenizer puts a space before the first word alone, and the runner reads each text as a first one."""
    tokenizer = llama_2(legacy=False)
    tokenizer.add_tokens("<image>", special_tokens=True)
    return families.llava(tokenizer, VICUNA)


@pytest.mark.slow
@pytest.mark.parametrize("family", [llava_with_llama_2, families.gemma3, families.lfm2_vl])
def test_each_family_answers_on_the_runner(family, tmp_path):
    model, processor = family()
    before, settings = copy.deepcopy(model.state_dict()), model.config.to_dict()
    calibration = [(photo(number), "What is it?") for number in range(18)]
    options = {"context": CONTEXT, "max_kl": 0.05} if family is families.gemma3 else {"context": 96, "max_bytes": 10**6}
    result = quantize_language_model(model, processor, images=True, calibration=calibration, **options)
    result.save(tmp_path)
    assert_same_state(model, before)
    assert model.config.to_dict() == settings
    generator = Generator.of_folder(tmp_path, PictureGenerator)
    require_the_models_answers(generator, model, processor, 20)
    assert result.generate("Hi", 4, image=photo()) == generator.generate("Hi", 4, None, image=photo())
    assert (generator.frame.fit == CROP) == (family is llava_with_llama_2)
    assert not result.report.language.pictures.are_drawn

    # The table is tied to the output layer, which is in another method.
    rows = [each for each in result.report.layers if each.name.endswith(("embed_tokens", "lm_head"))]
    assert {each.method for each in rows} == {"token_embedding", "text_decoder"}
    (table,) = (each for each in result._program.graphs["token_embedding"].buffers() if each.dtype == torch.int8)
    assert (tmp_path / "model.pte").read_bytes().count(table.numpy().tobytes()) == 1

    # A reply can be dropped, also with a recurrence or a sliding window.
    prompt = generator._encode("Which is it?", [photo()], {})
    generator.feed(generator.layout.parts(prompt.tokens, prompt.pictures, generator.chunk))
    expected = generator.logits([7, 8], len(prompt.tokens))
    for position in range(len(prompt.tokens), len(prompt.tokens) + 20):
        generator.logits([position], position)
    assert sqnr(expected, generator.logits([7, 8], len(prompt.tokens))) > 80


def llava_with(**settings):
    def family():
        model, processor = families.llava()
        vars(processor).update(settings)
        return model, processor

    return family


@pytest.mark.parametrize(
    ("family", "error", "cause"),
    [
        (families.llava_next, ModelError, "not one tile of pixels"),
        (families.paligemma, ModelError, "needs more than the embeddings|more to a prompt"),
        (families.qwen2_vl, ModelError, "not one tile of pixels"),
        (lambda: (tiny_model(), byte_tokenizer()), ModelError, "takes no pictures"),
        (lambda: (families.llava()[0], byte_tokenizer()), ConfigError, "is no processor"),
        (llava_with(patch_size=4), ModelError, "the prompt has room for"),
        (llava_with(chat_template=families.template("")), ConfigError, "does not write '<image>' once"),
    ],
)
def test_the_others_are_refused_before_the_long_work(family, error, cause, monkeypatch):
    monkeypatch.delattr(chats, "continued")
    with pytest.raises(error, match=cause):
        quantize_language_model(*family(), images=True)


def test_bad_input_gets_one_message_and_no_folder(built, tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/cat.jpg").write_bytes(b"\xff\xd8 and then nothing")
    source = built[2].parent / "model"
    cases = {
        "cat.jpg is not a picture": [source, "--calibration", tmp_path / "photos"],
        "leaves no room for an answer": [source, "--context", 20],
        "takes no pictures": [saved(tmp_path / "text", tiny_model(), byte_tokenizer())],
    }
    for cause, arguments in cases.items():
        status, printed, log = run("llm", *arguments, "--images", "-o", tmp_path / "out")
        assert (status, printed, len(log.splitlines())) == (1, "", 1)
        assert cause in log
        assert not (tmp_path / "out").exists()


def test_the_older_stack_is_told_what_to_install(monkeypatch):
    monkeypatch.setattr(stack, "_executorch", lambda: Version("1.5.1"))
    with pytest.raises(xnnquant.XnnquantError, match=r"Pictures need executorch 1\.6, and 1\.5\.1"):
        quantize_language_model("any", images=True)
