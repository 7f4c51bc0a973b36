"""Families with layer norms and a plain MLP."""

from support.family_cases import Case

CASES = [
    Case("gpt2"),
    Case("gpt_neox"),
    Case("gpt_neox", "sequential", {"use_parallel_residual": False}),
]
