"""Qwen3-VL, given text alone. test_qwen_images.py gives it images."""

from functools import partial

from support.models import qwen_vl
from support.models.family_cases import Case
from support.models.gated_delta import multimodal_oracle

CASES = [
    Case(name, write=partial(qwen_vl.write, model_type=name, tied=tied), oracle=multimodal_oracle)
    for name, tied in (("qwen3_vl", True), ("qwen3_vl_moe", False))
]
