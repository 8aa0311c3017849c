"""Run by .ci/run beside an installed package: quantize a model and a language model, and verify on Arm."""

import sys
from pathlib import Path

import tokenizers
import torch
import transformers
from torch import nn

import xnnquant
from xnnquant.cli import main

package = Path(xnnquant.__file__).resolve().parent
if Path.cwd().resolve() not in package.parents or not (package / "py.typed").exists():
    sys.exit(f"{package} is not a complete installed copy")
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)).eval()
samples = [torch.randn(1, 3, 8, 8) for _ in range(16)]
result = xnnquant.quantize(model, samples[0], samples)
result.save("model.pte", verify_on=["cortex-a76"])
result.report.to_html("report.html")
torch.testing.assert_close(result(samples[0]), model(samples[0]), atol=0.05, rtol=0)
print(result.report.program)

letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
words = tokenizers.Tokenizer(tokenizers.models.BPE({letter: index for index, letter in enumerate(letters)}, []))
words.pre_tokenizer, words.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("tiny")
transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=256, n_embd=32, n_layer=1, n_head=2)).save_pretrained(
    "tiny"
)
sys.exit(main(["llm", "tiny", "-o", "out", "--context", "16"]) or main(["generate", "out", "hello"]))
