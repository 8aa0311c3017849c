"""Default programs give on the wheel of ExecuTorch 1.4.1 what they give here. These run in make test-oldest."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import xnnquant
from tests.hub import picture_families
from tests.hub.kit import quantized, random_texts, run_in_pieces, saved, tiny_model, transformers
from tests.hub.test_pictures import photo, require_the_models_answers
from tests.hub.test_tokenizer import KINDS
from tests.kit import OneInputNet, chain, conv, draws, norm, sqnr
from xnnquant.cli import main
from xnnquant.hub.runner_check import verify_in_the_runner
from xnnquant.hub.text import chat
from xnnquant.hub.text.generation import Generator
from xnnquant.hub.text.tokenizer import PROBES, files_for_the_runner
from xnnquant.hub.vision.runner import PictureGenerator
from xnnquant.runtime.summary import summarize
from xnnquant.runtime.targets import HOST, Call
from xnnquant.runtime.targets.host import Turn

rewrites = pytest.importorskip("benchmarks.rewrites")  # it needs the examples' packages

# Two builds of XNNPACK may round a few integers otherwise. A wrong kernel would be far below this.
SAME_DB = 35


def require_the_same(program, samples, oldest):
    assert summarize(program).oldest_runtime == "1.4.1"
    calls = [Call("forward", list(sample)) for sample in samples]
    for here, there in zip(HOST.run(program, calls), oldest.run(program, calls), strict=True):
        assert min(map(sqnr, here, there)) > SAME_DB


@pytest.mark.parametrize("family", ["gemma3_text", "lfm2"])
def test_a_text_model(family, oldest):
    result = quantized(tiny_model(family), context=300)
    program = result.to_pte()
    assert summarize(program).oldest_runtime == "1.4.1"
    tokens = random_texts(2)
    here = run_in_pieces(lambda calls: HOST.run(program, calls), tokens)
    assert sqnr(here, run_in_pieces(lambda calls: oldest.run(program, calls), tokens)) > SAME_DB
    verify_in_the_runner(program, result._companions["tokenizer.json"].decode(), result._runner, host=oldest)


def test_its_runner_reads_each_kind_of_tokenizer(oldest):
    model = tiny_model("qwen3", vocab_size=1024, max_position_embeddings=256)
    with torch.no_grad():  # it says only tokens that are whole characters in each of them
        model.lm_head.weight[:32] = model.lm_head.weight[90:] = 0
    program = quantized(model, context=256).to_pte()
    for kind, make in KINDS.items():
        tokenizer = make()
        texts = [*PROBES, "Cafe\u0301"]
        if tokenizer.chat_template:
            texts = [chat.prompt_formats(tokenizer, text)[0] for text in texts]
        replies = oldest.chat(program, files_for_the_runner(tokenizer).json, [[Turn(text, 1)] for text in texts])
        counts = [len(chat.encode(tokenizer, text)) for text in texts]
        assert [reply.prompt_tokens for (reply,) in replies] == counts, kind


def test_a_model_that_takes_pictures_as_react_native_sends_them(oldest, tmp_path):
    model, processor = picture_families.smolvlm("idefics3")
    source = saved(tmp_path / "model", model, processor)
    assert main(["llm", str(source), "--float-images", "--context", "128", "-o", str(tmp_path / "out")]) == 0
    generator = Generator.of_folder(tmp_path / "out", PictureGenerator)
    require_the_models_answers(generator, model, processor, 25)
    picture = generator.frame.around(photo())
    assert picture.dtype == torch.float32
    tokenizer_json = (tmp_path / "out/tokenizer.json").read_text(encoding="utf-8")
    verify_in_the_runner(generator.program, tokenizer_json, generator, picture, host=oldest)


@pytest.mark.parametrize("name", rewrites.CASES)
def test_what_a_rewrite_writes(name, oldest):
    sample = rewrites.CASES[name].sample()
    require_the_same(rewrites.program(rewrites.CASES[name], sample, is_rewritten=True), [[sample]], oldest)


def test_an_embedder_of_variable_length(oldest):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=100, hidden_act="gelu_pytorch_tanh", **sizes))

    def embed(m, tokens):
        mask = tokens > 0
        states = m.bert(input_ids=tokens, attention_mask=mask).last_hidden_state
        return F.normalize((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    samples = [(torch.randint(100, [1, length]),) for length in range(8, 24)]
    shapes = ({1: Dim("length", max=32)},)
    result = xnnquant.quantize(OneInputNet(embed, bert=bert), samples[0], samples, dynamic_shapes=shapes)
    require_the_same(result.to_pte(), [samples[0], samples[-1], samples[3]], oldest)


def test_a_classifier_in_int8_and_float16(oldest):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_efficientnet", num_classes=10).eval()
    samples = draws(1, 3, 64, 64, count=16)
    quantizer = xnnquant.XNNPACKQuantizer.automatic().set_module_name("conv_stem", torch.float16)
    quantizer.set_module_name("blocks.0", torch.float16)
    require_the_same(xnnquant.quantize(model, samples[0], samples, quantizer=quantizer).to_pte(), samples[:2], oldest)


def test_a_detector(oldest):
    def detect(m, picture):
        fine = m.stem(picture)
        coarse = F.interpolate(m.down(F.max_pool2d(fine, 2)), scale_factor=2.0)
        boxes, scores = m.head(torch.cat([fine, coarse], 1)).flatten(2).split([16, 3], 1)
        sides = (boxes.view(1, 4, 4, -1).softmax(2) * m.bins).sum(2)
        return sides * 8 + m.anchors, scores.sigmoid()

    model = OneInputNet(
        detect,
        stem=chain(conv(3, 16, stride=2), norm(16), nn.SiLU()),
        down=chain(conv(16, 16), nn.ELU()),
        head=conv(32, 19, 1),
        bins=torch.arange(4.0).view(1, 1, 4, 1),
        anchors=torch.rand(1, 4, 256) * 32,
    )
    samples = draws(1, 3, 32, 32, count=16)
    require_the_same(xnnquant.quantize(model, samples[0], samples).to_pte(), samples[:2], oldest)
