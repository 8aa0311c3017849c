"""What `quantize_pretrained` makes its program from: in float, it must answer as the model's own library does."""

import json
import re
from pathlib import Path

import pytest
import torch

from tests.hub import pretrained_kit as kit
from tests.hub.pretrained_kit import answer, opened, peft, saved, sentence_transformers, timm, transformers
from tests.kit import sqnr
from xnnquant import ConfigError, ModelError, Recovery, quantize_pretrained

SMALL = {"size": {"height": 32, "width": 32}}
CROPPED = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
VIT = kit.TINY | {"image_size": 32, "patch_size": 8}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def trained(model, **config):
    """With adapters that change its answer."""
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **config)).eval()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ViT", SMALL),
        ("Bit", CROPPED),
        ("MobileViT", CROPPED),  # which takes BGR
        ("DeiT", CROPPED | {"size": {"height": 40, "width": 40}}),
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.8}),
        ("EfficientNet", SMALL),  # which divides twice
    ],
)
def test_the_report_describes_the_processor(name, settings, tmp_path):
    processor = getattr(transformers, f"{name}ImageProcessor")(**settings)
    folder = saved(tmp_path, transformers.ViTModel(transformers.ViTConfig(**VIT)), processor)
    picture = kit.photo()
    expected = processor(images=picture, return_tensors="pt")["pixel_values"]
    pretrained = opened(folder)
    one_level = float(expected.max() - expected.min()) / 100
    torch.testing.assert_close(kit.by_the_report(pretrained.usage, picture), expected, atol=one_level, rtol=0)

    on_frames = opened(folder, frames=True)
    frame = kit.by_the_report(on_frames.usage, picture)
    assert (frame.dtype, frame.shape) == (torch.uint8, (32, 32, 3))
    torch.testing.assert_close(on_frames.module(frame), answer(pretrained, picture), atol=0.1, rtol=0)


@pytest.mark.parametrize("labels", [kit.CLASSES, []], ids=["classifier", "backbone"])
def test_a_model_of_timm_at_another_size(labels, tmp_path):
    model = kit.timm_model(tmp_path, labels=labels)
    picture = kit.photo(size=(146, 73))
    pretrained = opened(tmp_path, size=64)
    settings = timm.data.resolve_model_data_config(model) | {"input_size": (3, 64, 64)}
    assert_close(answer(pretrained, picture), model(timm.data.create_transform(**settings)(picture)[None]))
    assert pretrained.files() == ({"labels.txt": b"red\ngreen\nblue\n"} if labels else {})


def test_a_large_photo_is_read_as_the_library_reads_it(tmp_path):
    model = kit.timm_model(tmp_path)
    kit.photo(size=(1440, 720)).save(tmp_path / "large.jpg")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pretrained = opened(tmp_path)
    (found,) = pretrained.inputs(pretrained.encode(tmp_path / "large.jpg"))
    assert sqnr(transform(kit.Image.open(tmp_path / "large.jpg")), found[0]) > 30


def test_a_vision_transformer_takes_another_size(tmp_path):
    kit.timm_model(tmp_path / "timm", "test_vit", img_size=32, depth=1)
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VIT))
    for folder in (tmp_path / "timm", saved(tmp_path / "vit", model, transformers.ViTImageProcessor(**SMALL))):
        pretrained = opened(folder, size=(64, 48))
        assert pretrained.example()[0].shape == (1, 3, 48, 64)
        assert answer(pretrained, kit.photo()).dim() == 2


def picture_model(kind):
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    if kind == "detection":
        layers = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
        config = transformers.DetrConfig(backbone_config=backbone, d_model=32, num_queries=5, **layers)
        return transformers.DetrForObjectDetection(config)
    stages = {"num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16]}
    stages |= {"patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [1, 2], "mlp_ratios": [1, 1]}
    if kind == "segmentation":
        config = transformers.SegformerConfig(decoder_hidden_size=8, **stages)
        return transformers.SegformerForSemanticSegmentation(config)
    fused = {"num_encoder_blocks": 4, "hidden_sizes": [8, 8, 16, 16], "decoder_hidden_size": 8, "depths": [1] * 4}
    return transformers.GLPNForDepthEstimation(transformers.GLPNConfig(num_attention_heads=[1] * 4, **fused))


@pytest.mark.parametrize(
    ("kind", "outputs", "advice"),
    [
        (
            "detection",
            ["logits", "pred_boxes"],
            "softmax, drop the last.*Output 1, float32 .1, 5, 4., has each query's box",
        ),
        ("segmentation", ["logits"], "take each pixel's largest"),
        ("depth", ["predicted_depth"], "for each pixel the depth"),
    ],
)
def test_other_models_for_pictures(kind, outputs, advice, tmp_path):
    model = picture_model(kind).eval()
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 32, "longest_edge": 64})
    pretrained = opened(saved(tmp_path, model, processor), size=(64, 32))
    picture = kit.photo(size=(128, 64))
    expected = model(processor(images=picture, return_tensors="pt")["pixel_values"])
    found = answer(pretrained, picture)
    found = found if isinstance(found, dict) else {outputs[0]: found}
    torch.testing.assert_close(found, {name: expected[name] for name in outputs}, atol=0.02, rtol=0)
    assert re.search(advice, pretrained.usage[1])


@pytest.mark.slow
def test_a_layer_in_two_groups_of_channels_is_smoothed_once():
    """SegFormer reshapes between tokens and maps, which the search for groups can follow only one way."""
    model = picture_model("segmentation").eval()
    processor = transformers.ViTImageProcessor(**SMALL)
    photos = [kit.photo(number) for number in range(4)]
    result = quantize_pretrained(model, photos, processor=processor, recovery=Recovery(smooth=True))
    pixels = processor(images=photos[0], return_tensors="pt").pixel_values
    assert sqnr(model(pixels).logits, result.module(pixels)) > 20


@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken"])
def test_an_embedder_pools_projects_and_normalizes(pooling, tmp_path):
    whole = kit.embedder(tmp_path, pooling)
    pretrained = opened(saved(tmp_path / "whole", whole))
    for text in kit.TEXTS[0], " ".join(kit.TEXTS):  # the second is cut
        assert_close(answer(pretrained, text), whole.encode([text], convert_to_tensor=True))


def test_an_embedder_with_fewer_positions_than_its_tokenizer_allows(tmp_path):
    assert opened(kit.embedder(tmp_path, family="mpnet")).context == 38


def test_a_prompt_is_named_and_left_out_of_the_pooling(tmp_path):
    whole = kit.embedder(tmp_path, prompts={"query": "ask ", "document": "read "}, default_prompt_name="query")
    pretrained = opened(whole)
    assert_close(answer(pretrained, "why"), whole.encode(["why"], convert_to_tensor=True))
    assert "after the prefix 'ask '" in pretrained.usage[0]
    assert "'read ' for a document" in pretrained.usage[2]


def test_a_reranker_finds_its_token_types(tmp_path):
    model = kit.text_model("AutoModelForSequenceClassification", num_labels=1)
    pretrained = opened(saved(tmp_path, model, kit.tokenizer()))
    pair = kit.TEXTS[1], kit.TEXTS[0]
    assert_close(answer(pretrained, pair), model(**kit.tokenizer()(*pair, return_tensors="pt")).logits)
    assert list(pretrained.files()) == ["tokenizer.json"]


def test_the_context_ends_where_the_positions_do(tmp_path):
    folder = saved(tmp_path, kit.text_model("AutoModelForTokenClassification", "roberta"), kit.tokenizer())
    assert answer(opened(folder), "a " * 50).shape == (1, 39, 2)  # the first position is padding's
    with pytest.raises(ConfigError, match="more than the model's 39 positions"):
        opened(folder, context=40)


def test_adapters_with_a_new_head_are_merged(tmp_path):
    base = saved(
        tmp_path / "base", kit.text_model("AutoModelForMaskedLM", "distilbert", hidden_dim=32), kit.tokenizer()
    )
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    model = trained(classifier, task_type="SEQ_CLS", target_modules=["q_lin"])
    pretrained = opened(saved(tmp_path / "adapters", model))
    assert_close(answer(pretrained, "why"), model(kit.tokenizer()("why", return_tensors="pt").input_ids).logits)
    assert not any("lora" in name for name, _ in pretrained.module.named_parameters())


def test_adapters_on_an_embedder_keep_its_pooling(tmp_path):
    base = saved(tmp_path / "base", kit.embedder(tmp_path, "cls"))
    whole = sentence_transformers.SentenceTransformer(base, device="cpu")
    whole.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False, task_type="FEATURE_EXTRACTION"))
    expected = whole.encode(["why"], convert_to_tensor=True)
    for folder in saved(tmp_path / "whole", whole), saved(tmp_path / "adapters", whole[0].model):
        pretrained = opened(folder)
        assert_close(answer(pretrained, "why"), expected)
        assert not any("lora" in name for name, _ in pretrained.module.named_parameters())


def test_adapters_on_a_model_of_timm(tmp_path):
    base = kit.timm_model(tmp_path / "base")
    base.reset_classifier(2)
    model = trained(base, target_modules=["conv2"], modules_to_save=["fc"])
    model.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    for given in saved(tmp_path / "adapters", model), model:
        pretrained = opened(given)
        assert_close(pretrained.module(*pretrained.example()), model(*pretrained.example()))
        assert len(pretrained.labels) == 2


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("modules.json", lambda modules: modules[1].update(type="own.Pooling")),
        ("2_Dense/config.json", lambda config: config.update(activation_function="own.Activation")),
        ("config.json", lambda config: config.update(model_type="own", auto_map={"AutoConfig": "own.Config"})),
    ],
)
def test_no_code_is_run(file, change, tmp_path, monkeypatch):
    folder = Path(saved(tmp_path / "whole", kit.embedder(tmp_path)))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(folder)
    edit_json(folder / file, change)
    with pytest.raises(ModelError, match="needs code of its own"):
        opened(folder)
    assert not (tmp_path / "ran").exists()


def test_an_embedder_that_lacks_weights_is_refused(tmp_path):
    folder = Path(saved(tmp_path / "whole", kit.embedder(tmp_path)))
    edit_json(folder / "config.json", lambda config: config.update(num_hidden_layers=2))
    with pytest.raises(ModelError, match=r"lacks encoder\.layer\.1"):
        opened(folder)
