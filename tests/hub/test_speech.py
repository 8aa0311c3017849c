"""A tiny random Whisper, from the call to the runner's loop."""

import copy
import json
import shutil
import wave

import pytest
import torch

import xnnquant
from tests.kit import precisions, sqnr
from xnnquant.cli import main
from xnnquant.hub.speech import clips, whisper
from xnnquant.hub.speech.prompt import Steering, settle_prompt
from xnnquant.hub.speech.runner import Transcriber
from xnnquant.runtime.summary import needs_shared_arenas
from xnnquant.runtime.tokenizer import RunnerTokenizer

transformers = pytest.importorskip("transformers")
pytest.importorskip("av")

RATE, CONTEXT = 16000, 16
MARKS = ["endoftext", "startoftranscript", "en", "de", "fr", "translate", "transcribe", "notimestamps"]
END, START, ENGLISH, GERMAN, FRENCH, TRANSLATE, TRANSCRIBE, NO_TIMES = range(256, 256 + len(MARKS))
SUPPRESSED = [*range(0, 256, 2), *range(START, NO_TIMES + 1)]


@pytest.fixture(scope="module")
def processor():
    from tokenizers.pre_tokenizers import ByteLevel

    marks = [f"<|{mark}|>" for mark in MARKS]
    vocabulary = {token: index for index, token in enumerate([*sorted(ByteLevel.alphabet()), *marks])}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_tokens(marks, special_tokens=True)
    return transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(chunk_length=1), tokenizer)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = {"pad_token_id": END, "bos_token_id": END, "eos_token_id": END, "decoder_start_token_id": START}
    lengths = {"max_source_positions": 50, "max_target_positions": CONTEXT}
    config = transformers.WhisperConfig(
        vocab_size=NO_TIMES + 1, d_model=64, init_std=0.15, **lengths, **sizes, **tokens
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(bias, std=0.1)
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        is_multilingual=True,
        lang_to_id={"<|en|>": ENGLISH, "<|de|>": GERMAN, "<|fr|>": FRENCH},
        task_to_id={"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        no_timestamps_token_id=NO_TIMES,
        suppress_tokens=SUPPRESSED,
        begin_suppress_tokens=[*range(1, 128), END],
    )
    return model


@pytest.fixture(scope="module")
def checkpoint(model, processor, tmp_path_factory):
    for each in (model, processor):
        each.save_pretrained(folder := tmp_path_factory.getbasetemp() / "whisper")
    return folder


@pytest.fixture(scope="module")
def built(model, processor, tmp_path_factory):
    before, settings = copy.deepcopy(model.state_dict()), model.generation_config.to_dict()
    result = xnnquant.quantize_speech_model(model, processor)
    result.save(folder := tmp_path_factory.mktemp("speech"))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.generation_config.to_dict() == settings
    return result, folder


@pytest.mark.slow
def test_a_size_is_met_with_four_bits_for_some_layers(model, processor, built):
    most = len(built[0].to_pte()) - 10_000
    result = xnnquant.quantize_speech_model(model, processor, max_bytes=most)
    found = [each for graph in result._program.graphs.values() for each in precisions(graph).values()]
    assert 0.96 * most < len(result.to_pte()) <= most
    assert "dynamic int8" in found and any("int4" in each for each in found)


def noise(count, seed=0):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed)) * torch.linspace(0.3, 0.01, count)


def write_wav(path, samples):
    with wave.open(str(path), "wb") as sound:
        sound.setparams((1, 2, RATE, 0, "NONE", ""))
        sound.writeframes((samples.clamp(-1, 1) * 32767).short().numpy().tobytes())
    return path


def test_the_runners_loop_follows_generate(model, processor, built):
    transcriber, (result, folder) = Transcriber.of_folder(built[1]), built
    assert {path.name for path in folder.iterdir()} == {"model.pte", "preprocessor.pte", "tokenizer.json"}
    assert not needs_shared_arenas(transcriber.program)
    for samples in (noise(RATE), noise(3000, 1), noise(1)):
        features = clips.features_of(processor.feature_extractor, samples)
        assert sqnr(features, transcriber.features(samples)) > 80
        options = {"return_dict_in_generate": True, "output_scores": True, "force_unique_generate_call": True}
        own = model.generate(features, task="transcribe", max_length=CONTEXT, **options)
        heard, tokens = transcriber.encode(samples), own.sequences[0].tolist()
        found = list(transcriber.greedy(heard))
        assert (found[:3], found[-1]) == (tokens[1:4], END)
        logits = [transcriber.logits(token, heard, at) for at, token in enumerate(tokens[:-1])][3:]
        for wanted, got in zip(torch.cat(own.scores), logits, strict=True):
            allowed = wanted.isfinite()
            assert sqnr(*(each[allowed] - each[allowed].mean() for each in (wanted, got))) > 22
            assert got.softmax(0)[~allowed].sum() < 1e-30
    assert result.transcribe(samples) == transcriber.text(found).strip()


def test_an_app_gets_only_the_words(built, processor):
    tokenizer = RunnerTokenizer((built[1] / "tokenizer.json").read_text(encoding="utf-8"))
    words = processor.tokenizer.encode(" Grüße, 世界", add_special_tokens=False)
    assert tokenizer.decode([GERMAN, TRANSCRIBE, NO_TIMES, *words, END]) == " Grüße, 世界"


def test_transcribe_takes_a_long_recording(built, tmp_path, capsys):
    (result, folder), pieces = built, []
    path = write_wav(tmp_path / "long.wav", torch.cat([noise(14000, seed) for seed in range(3)]))
    assert result.transcribe(path, on_text=pieces.append) == "".join(pieces)
    assert len(pieces) == 3
    assert main(["transcribe", str(folder), str(path)]) == 0
    assert capsys.readouterr().out == "".join(pieces) + "\n"
    assert result.transcribe(torch.zeros(3 * RATE)) == ""


def test_the_report(built):
    report = built[0].report
    figures = json.loads(report.to_json())["speech"]
    assert figures["bytes"] == (built[1] / "model.pte").stat().st_size
    assert 0 < figures["kl"] < 0.01 and figures["agreement"] > 0.8 and figures["real_time_factor"] > 0
    assert str(report).startswith("Word errors against float") and "synthetic voice" in report.to_html()
    assert len(report.work.program) > 1
    assert all(f"work of {method} on a phone" in report.summary for method in report.work.program)
    rows = {row.name: row for row in report.layers}
    for name in ("model.encoder.conv1", "model.decoder.layers.0.encoder_attn.k_proj", "proj_out"):
        assert (rows[name].precision, rows[name].own_sqnr > 30) == ("dynamic int8", True)
    assert rows["proj_out"].bytes == 0  # it is the table


def test_files_that_are_not_the_model_are_not_written(built, tmp_path, monkeypatch):
    result = built[0]
    script = result._scripts[0]
    quieter = script.sample._replace(samples=script.sample.samples / 2)
    for changed, message in (
        (script._replace(sample=quieter), "preprocessor is not the model's"),
        (script._replace(log_probabilities=(-script.log_probabilities).log_softmax(-1)), "too inaccurate"),
    ):
        monkeypatch.setattr(result, "_scripts", [changed])
        monkeypatch.setattr(result, "_plain_scores", None)
        with pytest.raises(xnnquant.ProgramError, match=message):
            result.save(tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_the_command_with_recordings_a_language_and_a_size(checkpoint, built, tmp_path, capsys):
    (recordings := tmp_path / "recordings").mkdir()
    write_wav(recordings / "long.wav", noise(3 * RATE))
    size, folder = (built[1] / "model.pte").stat().st_size - 15_000, tmp_path / "out"
    options = ["--calibration", recordings, "--language", "fr", "--max-size", size, "--json", folder / "report.json"]
    assert main(list(map(str, ["speech", checkpoint, "-o", folder, *options]))) == 0
    assert "held-out audio" in capsys.readouterr().out
    assert (folder / "model.pte").stat().st_size <= size
    transcriber = Transcriber.of_folder(folder)
    assert next(transcriber.greedy(transcriber.encode(noise(RATE)))) == FRENCH


@pytest.mark.parametrize(
    ("settings", "language", "expected"),
    [
        ({}, "German", [[GERMAN], [TRANSCRIBE]]),
        ({"forced_decoder_ids": [[1, None], [2, TRANSCRIBE]]}, None, [[ENGLISH, GERMAN, FRENCH], [TRANSCRIBE]]),
        ({"forced_decoder_ids": [[1, FRENCH], [2, TRANSLATE]]}, None, [[FRENCH], [TRANSLATE]]),
        ({"language": "french", "num_beams": 4, "return_timestamps": True}, None, [[FRENCH], [TRANSCRIBE]]),
        ({"language": "french"}, "de", [[GERMAN], [TRANSCRIBE]]),
        ({"task_to_id": None}, None, [[ENGLISH, GERMAN, FRENCH]]),
        ({"is_multilingual": False}, "en", []),
    ],
)
def test_the_prompt_of_a_fine_tune(model, processor, settings, language, expected):
    tuned = copy.deepcopy(model)
    vars(tuned.generation_config).update(settings)
    prompt = settle_prompt(tuned, torch.zeros(1, 80, 100), language)
    assert prompt.choices == [[START], *expected, [NO_TIMES]]
    clip = clips.listen(tuned, processor.feature_extractor, prompt, noise(RATE))
    assert torch.equal(clips.with_logits(tuned, Steering(prompt, CONTEXT), clip).logits[0].argmax(1), clip.tokens[1:])


def test_adapters_are_merged_and_take_their_bases_processor(checkpoint, tmp_path):
    peft = pytest.importorskip("peft")
    base = transformers.WhisperForConditionalGeneration.from_pretrained(checkpoint)
    tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    tuned.eval().save_pretrained(tmp_path)
    loaded = whisper.load_whisper(tmp_path)
    extractor, _ = whisper.load_processor(None, loaded, tmp_path)
    features = clips.features_of(extractor, noise(RATE))
    with torch.no_grad():
        assert sqnr(base.model.encoder(features)[0], whisper.WhisperEncoder(loaded)(features)) > 80


def test_an_older_transformers_is_named(model, monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.3.0")
    with pytest.raises(xnnquant.XnnquantError, match=r"5\.3\.0 is too old.*transformers>=5\.4"):
        xnnquant.quantize_speech_model(model)


def test_bad_input_gets_one_message_and_no_folder(model, checkpoint, built, tmp_path, capsys):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8, bos_token_id=0, eos_token_id=0)
    (other := transformers.GPT2LMHeadModel(config)).save_pretrained(tmp_path / "gpt2")
    model.save_pretrained(tmp_path / "bare")
    (empty := tmp_path / "empty.wav").touch()
    (shutil.copytree(built[1], tmp_path / "cut") / "preprocessor.pte").write_bytes(b"cut short")
    speech = ["speech", "-o", tmp_path / "out"]
    capsys.readouterr()
    for arguments, cause in (
        ([*speech, tmp_path / "gpt2"], "is a gpt2 model, and not a Whisper model"),
        ([*speech, tmp_path / "bare"], "no Whisper feature extractor"),
        ([*speech, checkpoint, "--language", "xx"], "no language 'xx'. It has"),
        ([*speech, checkpoint, "--calibration", empty], "empty.wav is empty"),
        ([*speech, checkpoint, "--calibration", tmp_path / "lost"], "There is no"),
        (["speech", checkpoint, "-o", checkpoint], "holds a checkpoint"),
        (["transcribe", built[1], empty], "empty.wav is empty"),
        (["transcribe", checkpoint, empty], "folder that `xnnquant speech` wrote"),
        (["transcribe", tmp_path / "cut", empty], "is damaged"),
    ):
        assert main(list(map(str, arguments))) == 1
        message = capsys.readouterr().err.partition("error: ")[2]
        assert cause in message and message.count("\n") == 1, message
    assert not (tmp_path / "out").exists()
    with pytest.raises(xnnquant.ModelError, match="GPT2LMHeadModel is not a Whisper model"):
        xnnquant.quantize_speech_model(other)
