"""Qwen3-VL and Qwen3.5 give transformers' prompt, tokens and probabilities, from pictures of any shape."""

import json

import numpy as np
import pytest

import nspeed
from nspeed.convert import open_checkpoint
from nspeed.convert.verification.verify import verify
from support.conversion import convert, edit_config, edited_tensors
from support.models import qwen_vl
from support.models.qwen_vl import IMAGE, ROPE
from support.models.vision import picture

TEXT = f"the {IMAGE} fox{IMAGE}{IMAGE}dog"
# One is scaled down, one is taller than wide, and one is scaled up.
IMAGES = [picture(1, 90, 47), picture(2, 17, 58), picture(3, 9, 7)]
LENGTH = {"max_new_tokens": 6, "min_new_tokens": 6}
YARN = ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "mrope_section": [1, 4, 1]}
ODD_TOWER = {
    "hidden_size": 36,
    "num_heads": 3,
    "hidden_act": "silu",
    "patch_size": 3,
    "spatial_merge_size": 3,
    "temporal_patch_size": 1,
    "num_position_embeddings": 150,
    "rope_parameters": {"rope_type": "axial", "rope_theta": 30.0},
    "deepstack_visual_indexes": [2, 7, 0, 1],  # Out of order, past the tower, and more than the decoder has blocks.
}
CASES = {
    "qwen3_vl": {"tied": True},
    "qwen3_vl-odd": {
        "text": {"num_hidden_layers": 2, "head_dim": 24, "attention_bias": True, "rope_parameters": YARN},
        "tower": ODD_TOWER,
        "images": {"resample": 2, "min_pixels": 700, "max_pixels": 1500},
    },
    "qwen3_vl_moe": {"text": {"mlp_only_layers": [1], "norm_topk_prob": False}},
    "qwen3_5": {"tied": True},
    "qwen3_5_moe": {"tower": {"spatial_merge_size": 1, "temporal_patch_size": 3}, "images": {"max_pixels": 600}},
}


@pytest.mark.parametrize("name", CASES)
def test_a_family_sees_what_its_oracle_sees(tmp_path, name):
    original = qwen_vl.write(tmp_path, name.partition("-")[0], **CASES[name])
    inputs = original.inputs(TEXT, IMAGES)
    tokens, logprobs = original.generate(inputs, **LENGTH)

    with nspeed.load(path := convert(tmp_path), threads=1, prompt_chunk=7) as model:
        result = model.generate(TEXT, images=IMAGES, logprobs=True, **LENGTH)
        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        assert result.token_ids == tokens
        np.testing.assert_allclose(result.logprobs, logprobs, rtol=0, atol=1e-4)
        beams = model.generate(result.prompt_token_ids, images=IMAGES, num_beams=3, **LENGTH)
        assert beams.token_ids == original.generate(inputs, num_beams=3, **LENGTH)[0]

    small = nspeed.quantize_model(path, tmp_path / "int8.gguf", weight_dtype="int8", group_size=32, threads=1)
    with nspeed.load(small, threads=1) as model:
        forced = [*result.prompt_token_ids, *tokens]
        scored = model.generate(forced, images=IMAGES, prompt_logprobs=True, max_new_tokens=0).prompt_logprobs
    assert 1e-5 < np.median(np.abs(np.subtract(scored[-len(tokens) :], logprobs))) < 0.1


def test_experts_may_be_stored_either_way_round(tmp_path):
    qwen_vl.write(tmp_path, "qwen3_vl_moe")
    expected = {name: one.read() for name, one in open_checkpoint(tmp_path).tensors.items() if "_exps" in name}
    with edited_tensors(tmp_path) as tensors:
        tensors |= {name: one.mT.contiguous() for name, one in tensors.items() if ".experts." in name}
    found = open_checkpoint(tmp_path).tensors
    assert len(expected) == 9
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name].read(), values)
        np.testing.assert_array_equal(found[name].matrix().rows(90, 101), np.concatenate(values)[90:101])


@pytest.mark.parametrize(
    ("model_type", "outtype", "tensor"),
    [("qwen3_vl", "f32", "deepstack_merger_list.1.linear_fc2.weight"), ("qwen3_5", "f16", "pos_embed.weight")],
)
def test_verify_checks_the_tower(tmp_path, model_type, outtype, tensor):
    qwen_vl.write(tmp_path, model_type)
    path = convert(tmp_path, outtype)
    assert (verification := verify(path, tmp_path)).ok, verification.lines()
    with edited_tensors(tmp_path) as tensors:
        tensors[f"model.visual.{tensor}"].neg_()
    assert [line.partition(":")[0] for line in verify(path, tmp_path).lines() if "MISMATCH" in line] == ["Image logits"]


def test_what_would_compute_something_else_is_refused(tmp_path):
    qwen_vl.write(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for section, changes, words in (
        ("vision_config", {"deepstack_visual_indexes": "0"}, "list of layer numbers"),
        ("vision_config", {"num_heads": 16}, "multiple of 4"),
        ("vision_config", {"rope_parameters": {"rope_type": "yarn"}}, "axial"),
        ("text_config", {"rope_parameters": ROPE | {"rope_type": "dynamic", "factor": 2.0}}, "changes with the length"),
        ("text_config", {"rope_parameters": ROPE | {"mrope_section": [4, 4]}}, "mrope_section"),
    ):
        edit_config(tmp_path, **config | {section: config[section] | changes})
        with pytest.raises(nspeed.CheckpointError, match=words):
            open_checkpoint(tmp_path)
    edit_config(tmp_path, **config)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"patch_size": 4, "merge_size": 1}))
    with pytest.raises(nspeed.CheckpointError, match="merge_size of 1, and the tower takes 2"):
        open_checkpoint(tmp_path)
