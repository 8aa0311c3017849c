"""A Llama-style model through ExecuTorch's own exporter, with the recipe that its documentation gives for XNNPACK."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

_RECIPE = (
    *("base.model_class=smollm2", "base.checkpoint=weights.pth", "base.params=params.json"),
    *("model.use_kv_cache=True", "model.use_sdpa_with_kv_cache=True", "model.enable_dynamic_shape=True"),
    *("model.dtype_override=fp32", "quantization.qmode=8da4w", "quantization.group_size=32"),
    *("quantization.embedding_quantize='8,0'", "backend.xnnpack.enabled=True", "backend.xnnpack.extended_ops=True"),
)
_RENAMED = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"},
    **{f"mlp.{name}_proj": f"feed_forward.w{index}" for index, name in enumerate(("gate", "down", "up"), 1)},
}


def checkpoint_of(model: transformers.PreTrainedModel) -> dict[str, torch.Tensor]:
    """With Meta's names, and with the rows of q and k in RoPE's pairs instead of its halves."""
    checkpoint = {}
    for name, weight in model.state_dict().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        for theirs, metas in _RENAMED.items():
            name = name.replace(theirs, metas)
        checkpoint[name] = weight
    return checkpoint


def parameters_of(config: transformers.PreTrainedConfig) -> dict[str, object]:
    return {
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "vocab_size": config.vocab_size,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": config.rope_parameters["rope_theta"],
    }


def build(name: str, path: Path, context: int) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        torch.save(checkpoint_of(model), Path(folder, "weights.pth"))
        Path(folder, "params.json").write_text(json.dumps(parameters_of(model.config)))
        del model
        sizes = f"export.max_seq_length={context}", f"export.max_context_length={context}"
        exporter = [sys.executable, "-m", "executorch.extension.llm.export.export_llm"]
        subprocess.run([*exporter, *_RECIPE, *sizes], cwd=folder, check=True, capture_output=True)
        path.write_bytes(next(Path(folder).glob("*.pte")).read_bytes())


if __name__ == "__main__":
    build(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
