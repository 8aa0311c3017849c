"""Models of text."""

from torch import Tensor, nn

from benchmarks.families.kit import (
    SEQ2SEQ,
    TEXT,
    VOCABULARY,
    Axis,
    Maker,
    from_module,
    from_transformers,
    padding_mask,
    words,
)

TOKENS = Axis("tokens", 12, 7)
SENTENCE = {"input_ids": words(TOKENS), "attention_mask": padding_mask(TOKENS)}
TRANSLATION = {**SENTENCE, "decoder_input_ids": words(Axis("decoded", 5, 3))}
GROUPED_QUERIES = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}


class LstmTagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 32), nn.Linear(32, 10)
        self.lstm = nn.LSTM(32, 16, batch_first=True, bidirectional=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embed(tokens))[0])


TASKS: dict[str, dict[str, Maker]] = {
    # Lowering unrolls the LSTM over the tokens, so they are few and their number is fixed.
    "tagging": {"BiLSTM": from_module(LstmTagger, words(4))},
    "text encoder": {
        "BERT": from_transformers("BertModel", SENTENCE, **TEXT),
        "RoBERTa": from_transformers("RobertaModel", SENTENCE, **TEXT),
        "ALBERT": from_transformers("AlbertModel", SENTENCE, **TEXT | {"num_hidden_layers": 2}, embedding_size=16),
        "MobileBERT": from_transformers(
            "MobileBertModel", SENTENCE, **TEXT, embedding_size=16, intra_bottleneck_size=16
        ),
        "DistilBERT": from_transformers(
            "DistilBertModel", SENTENCE, vocab_size=VOCABULARY, dim=32, n_layers=1, n_heads=4, hidden_dim=64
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
        "CLIP-text": from_transformers(
            "CLIPTextModelWithProjection", SENTENCE, **TEXT, projection_dim=16, bos_token_id=1, eos_token_id=2
        ),
    },
    "text decoder": {
        "GPT-2": from_transformers("GPT2LMHeadModel", SENTENCE, vocab_size=VOCABULARY, n_embd=32, n_layer=1, n_head=4),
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
            d_model=32,
            d_kv=8,
            d_ff=64,
            num_layers=1,
            num_heads=4,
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
