"""Quantize a causal language model to 4-bit groups with 8-bit embeddings, and continue a prompt on the runtime.

The program takes any length up to the calibration windows', and has no KV cache.
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import xnnquant
from xnnquant import get_symmetric_quantization_config as config

WINDOW, WINDOWS = 64, 32


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, use_cache=False).logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a few pages of text to calibrate on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--output", type=Path, default=Path("language_model.pte"))
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = Logits(AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)).eval()
    text = arguments.text.read_text(encoding="utf-8")[:50_000]
    windows = tokenizer(text, return_tensors="pt", verbose=False).input_ids.split(WINDOW, 1)[:-1][:WINDOWS]
    if not windows:
        parser.error(f"{arguments.text} has fewer than {WINDOW} tokens")

    grouped = config(is_per_channel=True, is_dynamic=True, weight_qmin=-8, weight_qmax=7, group_size=32)
    quantizer = (
        xnnquant.XNNPACKQuantizer().set_global(grouped).set_module_type(nn.Embedding, config(is_per_channel=True))
    )
    shapes = ({1: torch.export.Dim("length", max=WINDOW)},)
    result = xnnquant.quantize(model, windows[0], windows, quantizer=quantizer, dynamic_shapes=shapes)
    result.save(arguments.output)
    print(f"Wrote {arguments.output}: {arguments.output.stat().st_size / 1e6:.0f} MB")

    tokens = tokenizer(arguments.prompt, return_tensors="pt").input_ids
    for _ in range(16):
        tokens = torch.cat([tokens, result(tokens[:, -WINDOW:])[:, -1:].argmax(-1)], 1)
    print(tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    main()
