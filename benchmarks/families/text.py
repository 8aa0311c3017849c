"""Models of text."""

from torch import Tensor, nn

from benchmarks.families.kit import (
    HEADS,
    LAYERS,
    SEQ2SEQ,
    TEXT,
    VOCABULARY,
    WIDTH,
    Axis,
    Maker,
    from_module,
    from_transformers,
    padding_mask,
    words,
)

TOKENS = Axis("tokens", 32, 19)
SENTENCE = {"input_ids": words(TOKENS), "attention_mask": padding_mask(TOKENS)}
TRANSLATION = {**SENTENCE, "decoder_input_ids": words(Axis("decoded", 16, 9))}
GROUPED_QUERIES = {**TEXT, "num_key_value_heads": 2, "head_dim": WIDTH // HEADS}


class LstmTagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 128), nn.Linear(512, 10)
        self.lstm = nn.LSTM(128, 256, batch_first=True, bidirectional=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embed(tokens))[0])


TASKS: dict[str, dict[str, Maker]] = {
    # Lowering unrolls the LSTM over the tokens, so they are few and their number is fixed.
    "tagging": {"BiLSTM": from_module(LstmTagger, words(4))},
    "text encoder": {
        "BERT": from_transformers("BertModel", SENTENCE, **TEXT),
        "RoBERTa": from_transformers("RobertaModel", SENTENCE, **TEXT),
        "ALBERT": from_transformers("AlbertModel", SENTENCE, **TEXT, embedding_size=128),
        "MobileBERT": from_transformers(
            "MobileBertModel", SENTENCE, vocab_size=VOCABULARY, num_hidden_layers=LAYERS, num_feedforward_networks=2
        ),
        "DistilBERT": from_transformers(
            "DistilBertModel",
            SENTENCE,
            vocab_size=VOCABULARY,
            dim=WIDTH,
            n_layers=LAYERS,
            n_heads=HEADS,
            hidden_dim=4 * WIDTH,
        ),
        "DeBERTa": from_transformers(
            "DebertaV2Model",
            SENTENCE,
            **TEXT,
            relative_attention=True,
            max_relative_positions=16,
            pos_att_type=["c2p", "p2c"],
            position_biased_input=False,
        ),
        "ModernBERT": from_transformers(
            "ModernBertModel",
            SENTENCE,
            **TEXT,
            local_attention=16,
            pad_token_id=0,
            bos_token_id=1,
            eos_token_id=2,
            cls_token_id=1,
            sep_token_id=2,
        ),
        "CLIP-text": from_transformers(
            "CLIPTextModelWithProjection", SENTENCE, **TEXT, projection_dim=WIDTH, bos_token_id=1, eos_token_id=2
        ),
    },
    "text decoder": {
        "GPT-2": from_transformers(
            "GPT2LMHeadModel", SENTENCE, vocab_size=VOCABULARY, n_embd=WIDTH, n_layer=LAYERS, n_head=HEADS
        ),
        "GPT-NeoX": from_transformers("GPTNeoXForCausalLM", SENTENCE, **TEXT),
        "Llama": from_transformers("LlamaForCausalLM", SENTENCE, **GROUPED_QUERIES),
        "Qwen3": from_transformers("Qwen3ForCausalLM", SENTENCE, **GROUPED_QUERIES),
        "Gemma": from_transformers("GemmaForCausalLM", SENTENCE, **GROUPED_QUERIES),
        "Phi-3": from_transformers("Phi3ForCausalLM", SENTENCE, **TEXT, pad_token_id=0, eos_token_id=2),
    },
    "encoder-decoder": {
        "T5": from_transformers(
            "T5ForConditionalGeneration",
            TRANSLATION,
            vocab_size=VOCABULARY,
            d_model=WIDTH,
            d_kv=WIDTH // HEADS,
            d_ff=4 * WIDTH,
            num_layers=1,
            num_heads=HEADS,
        ),
        "BART": from_transformers("BartForConditionalGeneration", TRANSLATION, **SEQ2SEQ),
        "Marian": from_transformers(
            "MarianMTModel",
            TRANSLATION,
            **SEQ2SEQ,
            activation_function="swish",
            scale_embedding=True,
            pad_token_id=0,
            decoder_start_token_id=0,
        ),
    },
}
