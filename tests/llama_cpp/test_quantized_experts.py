"""Each program runs the stacks of matrices that the other has quantized."""

import pytest
from convert.models.cases.experts import CASES
from convert.quantized.test_mxfp4 import pack_experts

import nspeed
from support.llama_cpp import assert_same_predictions


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "Q4_0") for name in ("mixtral", "qwen2_moe", "deepseek_v3", "glm4_moe")),
        ("gpt_oss-truncated", "MXFP4_MOE"),
    ],
)
def test_either_quantizer_s_file_runs_in_both(llama, tmp_path, name, kind):
    next(case for case in CASES if case.name == name).prepare(tmp_path)
    f32, theirs = nspeed.convert_model(tmp_path, tmp_path / "f32.gguf"), tmp_path / "theirs.gguf"
    llama("quantize", f32, theirs, kind, 1)
    # Each program rounds activations in its own way, which sends a few tokens to another expert.
    for path in (theirs, nspeed.quantize_model(f32, tmp_path / "ours.gguf", precision="q4_0", method="rtn")):
        assert_same_predictions(llama, path, tmp_path, 0.15)


def test_our_file_with_gpt_oss_s_published_experts_runs_in_both(llama, tmp_path):
    (folder := tmp_path / "tiny").mkdir()
    next(case for case in CASES if case.name == "gpt_oss-truncated").prepare(folder)
    pack_experts(folder)
    path = nspeed.quantize_model(folder, tmp_path / "ours.gguf", precision="q4_k_m", method="rtn")
    assert_same_predictions(llama, path, tmp_path, 0.15)
