"""Small models with random weights, and batches for them."""

import itertools

import tokenizers
import torch
import transformers
from torch import nn

BERT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
BUILDERS = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    ),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **BERT)
    ),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=50, **BERT)),
    "opt": lambda: transformers.OPTForCausalLM(
        transformers.OPTConfig(
            vocab_size=50, hidden_size=32, ffn_dim=64, num_hidden_layers=2, num_attention_heads=2
        )
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=50, d_model=32, d_kv=16, d_ff=64, num_layers=2, num_heads=2, decoder_start_token_id=0
        )
    ),
}
SMALL = BERT | {"vocab_size": 50, "num_key_value_heads": 1, "head_dim": 16, "num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**SMALL, num_local_experts=4)
    ),
    "qwen3-moe": lambda: transformers.Qwen3MoeForCausalLM(
        transformers.Qwen3MoeConfig(**SMALL, num_experts=5, moe_intermediate_size=48)
    ),
    "gpt-oss": lambda: transformers.GptOssForCausalLM(
        transformers.GptOssConfig(**SMALL, num_local_experts=4)
    ),
}
OTHERS = {
    "gemma": lambda: transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**SMALL)),
    "falcon": lambda: transformers.FalconForCausalLM(transformers.FalconConfig(vocab_size=50, **BERT)),
}


def build(name):
    return (BUILDERS | MIXTURES | OTHERS)[name]().eval()


def batch(name, lengths=(9, 4, 6), target_lengths=(3, 9, 5)):
    def sequences(lengths):
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        return torch.randint(3, 50, mask.shape), mask.long()

    inputs = dict(zip(("input_ids", "attention_mask"), sequences(lengths), strict=True))
    if name == "t5":
        inputs["decoder_input_ids"], inputs["decoder_attention_mask"] = sequences(target_lengths)
    return inputs


def mlp(*sizes):
    layers = [part for pair in itertools.pairwise(sizes) for part in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def dense_weight(layer):
    """An SKLinear's weight [out, in] in float64, from its parameters."""
    s1, u2, u1, s2 = (part.double() for part in (layer.s1, layer.u2, layer.u1, layer.s2))
    return u1.T @ s1 + s2.T @ u2


def tokenizer():
    """Its words are the numbers under 50."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(word): word for word in range(50)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)
