"""Families with rope and, for the most part, a gated MLP."""

from support.family_cases import Case

CASES = [
    Case("llama"),
    Case("llama", "biases", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
]
