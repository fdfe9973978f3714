"""The dense decoders. Each dropout field has a rate of its own, so that a swap shows."""

import transformers as tf

from families import VOCABULARY, Case

ALL_LINEAR = dict(target_modules="all-linear")
TOKENS = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=2)
GPT_DROPOUT = dict(embd_pdrop=0.1, attn_pdrop=0.2, resid_pdrop=0.3)

CASES = [
    Case("opt", tf.OPTForCausalLM, dict(attention_dropout=0.2), base="../models/opt"),
    Case("gpt2", tf.GPT2LMHeadModel, GPT_DROPOUT, base="../models/gpt2"),
    Case("gptj", tf.GPTJForCausalLM, GPT_DROPOUT, base="../models/gptj"),
    Case("llama", tf.LlamaForCausalLM, dict(attention_dropout=0.2), base="../models/llama"),
]
