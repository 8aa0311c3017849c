"""`xnnquant quantize` and `xnnquant verify` on a pretrained model's folder, with data as people keep it."""

import json
import pickle
import re
from pathlib import Path

import pytest
import torch

from tests.hub import pretrained_kit as kit
from tests.hub.pretrained_kit import Image, saved, transformers
from tests.kit import run, sqnr
from xnnquant import CalibrationError, ConfigError, XNNPACKQuantizer, quantize_pretrained
from xnnquant.cli import main
from xnnquant.deploy.report.accuracy import paired_interval, wilson_interval
from xnnquant.hub.data.examples import text_examples
from xnnquant.hub.pretrained import marking
from xnnquant.hub.pretrained.labels import Classes

tokenizers = pytest.importorskip("tokenizers")


def tinted(number, channel):
    pixels = torch.randint(120, [40, 48, 3], generator=torch.Generator().manual_seed(number))
    pixels[..., channel] += 120
    return Image.fromarray(pixels.to(torch.uint8).numpy())


def colour_classifier():
    """Its head is fitted to tell the tints apart."""
    labels = dict(enumerate(kit.CLASSES))
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], id2label=labels)
    model = transformers.ResNetForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    pixels = processor(images=[tinted(0, channel) for channel in labels], return_tensors="pt").pixel_values
    with torch.no_grad():
        features = model.resnet(pixels).pooler_output.flatten(1)
        model.classifier[1].weight.copy_(torch.linalg.pinv(features).T)
        model.classifier[1].bias.zero_()
    return model, processor


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A classifier in "model", and in "photos" a subfolder for each class. One red picture lies among the blue."""
    monkeypatch.chdir(tmp_path)
    model, processor = colour_classifier()
    saved("model", model, processor)
    for channel, name in enumerate(kit.CLASSES):
        Path("photos", name).mkdir(parents=True)
        for number, suffix in enumerate(["jpg", "PNG", "webp", "bmp", "tiff", "gif"]):
            tinted(10 * channel + number, channel).save(f"photos/{name}/{number}.{suffix}")
    tinted(50, 0).save("photos/blue/download", "JPEG")
    tinted(51, 1).save("photos/green/last.png")
    for stray in "Thumbs.db", "red/._0.jpg", "red/notes.txt", "LICENSE":
        Path("photos", stray).write_text("no picture")
    return model, processor


@pytest.mark.slow
def test_a_classifier_from_its_folder_to_the_app(project, capsys):
    model, processor = project
    line = "quantize model --calibration photos --validation photos --frames --size 48x40 -o app/model.pte"
    assert main([*line.split(), "--json", "app/report.json"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("top-1 accuracy: 95.0% for the program (95% interval 76.4 to 99.1), and 95.0% for the")
    assert "permute" not in printed  # among the operators outside the delegate
    assert Path("app/labels.txt").read_text().split() == kit.CLASSES

    picture = tinted(99, 2)
    frame = kit.by_the_report(json.loads(Path("app/report.json").read_text())["notes"], picture)
    expected = model(**processor(images=picture, do_resize=False, return_tensors="pt")).logits
    assert sqnr(expected, run(Path("app/model.pte").read_bytes(), (frame,))[0]) > 20

    verify = ["verify", "app/model.pte", "model", "--samples", "photos", "--max-drop", "0"]
    assert main(verify) == 0
    assert capsys.readouterr().out.startswith("top-1 accuracy: 95.0% for the program")
    model.classifier[1].bias.data[0] = 3  # so that the model calls all of them red
    saved("model", model)
    assert main(verify) == 1


@pytest.mark.slow
def test_a_frame_reaches_a_float16_stem_without_being_moved(project):
    quantizer = XNNPACKQuantizer.automatic().set_module_name("resnet.embedder", torch.float16)
    result = quantize_pretrained("model", "photos", frames=True, quantizer=quantizer)
    assert not any("permute" in name for name in result.report.program.operators_outside)
    assert result.report.outputs[0].sqnr > 25


@pytest.mark.slow
def test_a_limit_on_the_drop_is_met_by_a_quantized_program(project):
    result = quantize_pretrained("model", "photos", validation="photos", max_drop=0)
    accuracy = result.report.accuracy
    assert (accuracy.samples, accuracy.drop) == (10, 0)
    assert result.weights
    assert pickle.loads(pickle.dumps(result)).report.accuracy == accuracy


@pytest.mark.slow
def test_a_limit_that_nothing_meets_writes_nothing(project, capsys):
    """A recipe fixes the head at int8, where a large part that all classes share rounds their differences away."""
    model, _ = project
    model.classifier[1].weight.data += 1e4 * model.classifier[1].weight.abs().max() * torch.rand(16)
    saved("model", model)
    Path("r.yaml").write_text("version: 1\nmodule_names: {classifier: {is_per_channel: true, is_dynamic: true}}")
    line = "quantize model --calibration photos --validation photos --max-drop 1 --recipe r.yaml -o app/model.pte"
    assert main(line.split()) == 1
    assert "could not meet the budget" in capsys.readouterr().err
    assert not Path("app").exists()


@pytest.mark.slow
def test_verify_names_a_drop_that_is_too_large(project, capsys):
    model, _ = project
    model.classifier[1].weight.data = model.classifier[1].weight.data.roll(1, 0)
    quantize_pretrained(saved("other", model, project[1]), "photos").save("other.pte")
    assert main(["verify", "other.pte", "model", "--samples", "photos", "--max-drop", "5", "--min-sqnr=-inf"]) == 1
    assert "loses more than 5 points" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model --calibration empty", "empty holds no pictures"),
        ("model --calibration absent", "There is no absent"),
        ("model --calibration broken", r"cut\.jpg is damaged or cut short"),
        ("model --calibration photos --validation broken", r"cut\.jpg is damaged or cut short"),
        ("model --calibration photos --validation misnamed", "'gren', which is none of the model's classes"),
        ("model --calibration photos --max-drop 1", "needs labelled validation samples"),
        ("model --calibration photos --validation photos/red --max-drop 1", "subfolder for each class"),
        ("model --calibration photos --context 8", "A context is for texts"),
        ("language --calibration photos", "GPT2LMHeadModel, which is another kind.*xnnquant llm"),
        ("empty --calibration photos", "has no config.json"),
    ],
)
def test_an_error_is_one_message_and_writes_nothing(project, capsys, line, message):
    for folder in "empty", "broken", "misnamed/gren":
        Path(folder).mkdir(parents=True)
    Path("broken/cut.jpg").write_bytes(Path("photos/red/0.jpg").read_bytes()[:-200])
    tinted(0, 1).save("misnamed/gren/0.png")
    transformers.GPT2Config(architectures=["GPT2LMHeadModel"]).save_pretrained("language")
    transformers.logging.disable_progress_bar()
    capsys.readouterr()
    assert main(["quantize", *line.split(), "-o", "app/model.pte"]) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert re.match(f"error: .*{message}", error)
    assert not Path("app").exists()


@pytest.mark.slow
def test_an_embedder_needs_no_data_and_takes_any_length(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    whole = kit.embedder(tmp_path)
    assert main(["quantize", saved("whole", whole), "--context", "24", "-o", "search/model.pte"]) == 0
    assert "built-in sentences" in capsys.readouterr().out
    program = Path("search/model.pte").read_bytes()
    tokenizer = tokenizers.Tokenizer.from_file("search/tokenizer.json")
    longest = torch.tensor([tokenizer.encode(" ".join(kit.TEXTS)).ids])
    assert longest.shape == (1, 24)
    for ids, mask in (longest[:, :1], [1]), (longest, [1] * 24), (longest[:, :6], [1, 1, 1, 1, 0, 0]):
        inputs = {"input_ids": ids, "attention_mask": torch.tensor([mask])}
        assert sqnr(whole(dict(inputs))["sentence_embedding"], run(program, tuple(inputs.values()))[0]) > 25
    assert main(["verify", "search/model.pte", "whole"]) == 0


@pytest.mark.slow
def test_a_reranker_on_a_table_of_pairs(tmp_path):
    model = kit.text_model("AutoModelForSequenceClassification", num_labels=1)
    model.classifier.bias.data += 10  # so that it finds all relevant
    pairs = [(query, passage) for query in kit.TEXTS[1::2] for passage in kit.TEXTS]
    rows = [f"{query};{passage};{int(number < 7)}\n" for number, (query, passage) in enumerate(pairs)]
    table = tmp_path / "pairs.csv"
    table.write_text("".join(["My pairs\n\nQuery;Passage;Label\n", *rows]))
    result = quantize_pretrained(model, table, validation=table, processor=kit.tokenizer())
    assert (result.report.accuracy.program, result.report.accuracy.float_model) == (70, 70)
    inputs = kit.tokenizer()(*pairs[0], return_tensors="pt")
    assert abs(result(inputs.input_ids, inputs.attention_mask) - model(**inputs).logits) < 0.1


def marks_in_float(folder, data):
    pretrained = kit.opened(folder)
    labelled = marking.with_class_numbers(text_examples(data, "The data"), pretrained)
    return marking.labelled_samples(labelled, pretrained).marks(pretrained.module).of_the_model.tolist()


def test_a_tagger_is_marked_on_each_words_first_token(tmp_path):
    model = kit.text_model("AutoModelForTokenClassification", id2label={0: "O", 1: "B-PER"})
    words = ["ada", "sang", "so", "well"]
    tags = model(**kit.tokenizer()(" ".join(words), return_tensors="pt")).logits[0, [1, 4, 8, 10]].argmax(1).tolist()
    record = {"tokens": words, "ner_tags": [tags[0], model.config.id2label[tags[1]], 1 - tags[2], tags[3]]}
    assert marks_in_float(saved(tmp_path, model, kit.tokenizer()), [record]) == [True, True, False, True]


def test_an_embedder_is_marked_by_its_neighbours_label(tmp_path):
    texts = [("why", "a"), ("Why", "a"), ("a cat sat", "b"), ("A cat sat", "c")]
    records = [{"text": text, "label": label} for text, label in texts]
    assert marks_in_float(kit.embedder(tmp_path), records) == [True, True, False, False]


def test_a_regression_has_no_accuracy_to_limit(tmp_path):
    model = kit.text_model("AutoModelForSequenceClassification", num_labels=1, problem_type="regression")
    with pytest.raises(ConfigError, match="no accuracy for a regression"):
        quantize_pretrained(model, validation=[("why", 0.5)], max_drop=1, processor=kit.tokenizer())


def test_labels_as_people_spell_them():
    info = kit.timm.data.ImageNetInfo()
    classes = Classes([info.index_to_description(index) for index in range(1000)])
    for label in "goldfish", "Carassius_auratus", "n01443537", "n01443537-goldfish", "001", 1, "1.0", torch.tensor(1):
        assert classes.index(label, "It") == 1
    assert Classes(["1", "2", "3"]).index(1, "It") == 0
    with pytest.raises(CalibrationError, match=r"may be class 0 .* or 1"):
        Classes(["crane, bird", "crane, machine"]).index("crane", "It")


def test_the_intervals():
    assert wilson_interval(81, 263) == pytest.approx((25.53, 36.62), abs=0.01)  # Newcombe's example
    assert paired_interval(0, 0, 98) == pytest.approx((-2.77, 2.77), abs=0.01)
