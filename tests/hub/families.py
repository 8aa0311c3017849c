"""Tiny members of the families of language models. The tests try each, and `docs/generate.py` lists them."""

from typing import NamedTuple

_PLAIN = {"vocab_size": 264, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
_GROUPED = {**_PLAIN, "intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
_TIED = {**_GROUPED, "tie_word_embeddings": True}
_TWO = {**_GROUPED, "num_hidden_layers": 2}
_WINDOWS = {**_TWO, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_SHARING = {**_WINDOWS, "num_hidden_layers": 3, "layer_types": ["sliding_attention", *["full_attention"] * 2]}
_SHARING |= {"num_kv_shared_layers": 1, "vocab_size_per_layer_input": 264, "hidden_size_per_layer_input": 16}
_CONVOLUTIONS = {**_TWO, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
_DELTA = {**_TWO, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16}
_DELTA |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = {**_GROUPED, **_EXPERTS, "num_key_value_heads": 4, "head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 16}
_LATENT |= {"qk_nope_head_dim": 16, "kv_lora_rank": 32, "q_lora_rank": 32, "n_routed_experts": 4, "n_group": 2}
_LATENT |= {"topk_group": 1, "first_k_dense_replace": 0}
_MAMBA = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_d_state": 8, "shared_intermediate_size": 32}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 16, "patch_size": 4}


class Family(NamedTuple):
    name: str
    has: str
    settings: dict
    is_rotated: bool = True
    is_run: bool = False  # on the runtime, in every test run. It has operators that no other has.
    refusal: str | None = None


def _with_pictures(text_family, text, **others):
    return {"text_config": text | {"model_type": text_family}, "vision_config": _VISION, **others}


FAMILIES = {
    "llama": Family("Llama, SmolLM2", "", _TIED),
    "smollm3": Family("SmolLM3", "", _TIED),
    "mistral": Family("Mistral", "Sliding windows", {**_GROUPED, "sliding_window": 6}),
    "qwen2": Family("Qwen2.5", "Sliding windows", {**_WINDOWS, "use_sliding_window": True}),
    "qwen3": Family("Qwen3", "", {**_TIED, "attention_bias": True}),
    "gemma2": Family("Gemma 2", "Sliding windows, capped scores", _WINDOWS, is_rotated=False),
    "gemma3_text": Family("Gemma 3", "Sliding windows", _WINDOWS, is_rotated=False),
    "gemma4_text": Family(
        "Gemma 4",
        "Layers that share a cache",
        {**_SHARING, "global_head_dim": 32},
        is_rotated=False,
        is_run=True,
    ),
    "phi": Family("Phi-2", "", _GROUPED),
    "phi3": Family("Phi-3, Phi-4", "Sliding windows", {**_GROUPED, "sliding_window": 7}),
    "granite": Family("Granite 3", "", _TIED),
    "olmo2": Family("OLMo 2", "", _GROUPED, is_rotated=False),
    "stablelm": Family("StableLM", "", _GROUPED),
    "starcoder2": Family("StarCoder2", "", _GROUPED),
    "gpt2": Family("GPT-2", "", {**_PLAIN, "n_positions": 48}),
    "gpt_neox": Family("Pythia", "", {**_PLAIN, "intermediate_size": 128}),
    "lfm2": Family("LFM2", "Short convolutions", _CONVOLUTIONS),
    "qwen3_5_text": Family("Qwen3.5", "The gated delta rule", _DELTA, is_run=True),
    "qwen3_moe": Family("Qwen3-MoE", "Experts", _GROUPED | _EXPERTS),
    "mixtral": Family("Mixtral", "Experts", _GROUPED | _EXPERTS),
    "granitemoe": Family("Granite 3 MoE", "Experts", _GROUPED | _EXPERTS),
    "lfm2_moe": Family(
        "LFM2-MoE",
        "Short convolutions, experts",
        {**_CONVOLUTIONS, **_EXPERTS, "num_dense_layers": 1},
        is_run=True,
    ),
    "deepseek_v3": Family("DeepSeek-V3", "Latent attention, experts", _LATENT),
    "llama4_text": Family(
        "Llama 4",
        "Complex numbers, attention in chunks, experts",
        {**_GROUPED, **_EXPERTS, "intermediate_size_mlp": 64, "attention_chunk_size": 6},
        is_rotated=False,
    ),
    "smolvlm": Family("SmolVLM", "Its text half", _with_pictures("llama", _GROUPED, image_token_id=263)),
    "llava": Family("LLaVA", "Its text half", _with_pictures("llama", _GROUPED, image_token_index=263)),
    "mamba": Family("Mamba", "a selective scan", {**_PLAIN, "state_size": 4}, refusal="other results"),
    "granitemoehybrid": Family("Granite 4 H", "Mamba layers", _TWO | _EXPERTS | _MAMBA, refusal="other results"),
    "gpt_oss": Family("gpt-oss", "attention sinks", _WINDOWS | _EXPERTS, refusal="other results"),
    "bloom": Family("BLOOM", "attention of its own", _PLAIN, refusal="no attention"),
}


# The least SQNR in int8 and at 4 bits, up to 3 dB under what was measured. Random weights lose far more at 4 bits than
# trained ones, which would hide a fault. So the first is what holds a family to its model.
FLOORS = {
    "llama": (29, 10),
    "smollm3": (29, 10),
    "mistral": (29, 10),
    "qwen2": (27, 10),
    "qwen3": (30, 12),
    "gemma2": (31, 12),
    "gemma3_text": (30, 12),
    "gemma4_text": (18, 5),
    "phi": (34, 13),
    "phi3": (29, 10),
    "granite": (27, 7),
    "olmo2": (28, 7),
    "stablelm": (30, 10),
    "starcoder2": (33, 16),
    "gpt2": (33, 16),
    "gpt_neox": (34, 14),
    "lfm2": (26, 7),
    "qwen3_5_text": (22, 8),
    "qwen3_moe": (29, 8),
    "mixtral": (29, 6),
    "granitemoe": (27, 5),
    "lfm2_moe": (28, 9),
    "deepseek_v3": (29, 5),
    "llama4_text": (30, 9),
    "smolvlm": (28, 7),
    "llava": (29, 7),
}


def settings(family):
    return FAMILIES[family].settings if family in FAMILIES else _PLAIN


def table():
    """The families that work, by what is special in them, and those that are refused."""
    working = {}
    for each in FAMILIES.values():
        if not each.refusal:
            working.setdefault(each.has or "Nothing", []).append(each.name)
    rows = [f"| {', '.join(names)} | {special} |" for special, names in working.items()]
    refused = ", ".join(f"{each.name} ({each.has})" for each in FAMILIES.values() if each.refusal)
    return "\n".join(["| Family | What is special |", "|---|---|", *rows, "", f"These are refused at once: {refused}."])
