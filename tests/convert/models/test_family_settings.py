"""What the test of all families does not reach: refusals, other tools' keys, given embeddings and --verify."""

import math

import numpy as np
import pytest
import torch

import nspeed
from nspeed import ir
from nspeed.convert import build_graph, open_checkpoint
from nspeed.convert.config import Config
from nspeed.convert.families import tensor_map_for
from nspeed.convert.hparams import HParams
from nspeed.convert.models.gemma2 import score_scale
from nspeed.formats.source import ModelSource
from support.commands import ns_ok
from support.models.family_cases import TOKENS, all_cases

CASES = {case.name: case for case in all_cases()}


@pytest.mark.parametrize(
    ("model_type", "values", "message"),
    [
        ("mistral", {"sliding_window": -1}, "sliding_window to -1"),
        ("mistral", {"layer_types": ["full_attention"]}, "a list of 32 names"),
        ("qwen3", {"partial_rotary_factor": 0.5, "rope_scaling": {"type": "yarn"}}, "partial_rotary_factor to 0.5"),
        ("qwen2", {"rope_scaling": {"type": "mrope"}}, 'type to "mrope"'),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention to true"),
        ("gemma3", {"text_config": {"hidden_size": 0}}, "text_config in config.json sets hidden_size to 0"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": {"rope_type": "yarn"}}}, 'rope_type to "yarn"'),
        ("gptj", {"rotary_dim": 512}, "cannot turn 512 of a head's 256"),
        ("gptj", {"n_embd": "wide"}, 'n_embd to "wide"'),
        ("codegen", {"n_head": 2}, "a multiple of 4"),
        ("codegen", {"auto_map": {"AutoConfig": "own.Config"}}, "auto_map"),
        ("mpt", {"attn_config": {"prefix_lm": True}}, "attn_config in config.json sets prefix_lm to true"),
        ("mpt", {"attn_config": {"attn_type": "other"}}, "nspeed has multihead_attention"),
        ("mpt", {"norm_type": "rmsnorm"}, 'norm_type to "rmsnorm"'),
        ("mpt", {"logit_scale": 0.5}, "logit_scale to 0.5"),
        ("RefinedWeb", {"n_head_kv": 8}, "is 71, which 8 heads cannot share"),
        ("smollm3", {"no_rope_layers": [3]}, "a 0 or a 1 for each of the 36 layers"),
        ("olmo2", {"sliding_window": 8}, "sliding_window to 8"),
        ("olmo3", {"rope_theta": 1e4}, "rope_theta to 10000.0, but it is not clear which layers"),
        ("olmo3", {"rope_parameters": {"rope_type": "yarn"}}, 'rope_type to "yarn", but it is not clear which layers'),
        ("olmo3", {"rope_parameters": {"sliding_attention": {"rope_type": "yarn"}}}, 'rope_type to "yarn"'),
        ("olmoe", {"clip_qkv": 0}, "clip_qkv to 0"),
        ("glm4_moe", {"scoring_func": "softmax"}, 'scoring_func to "softmax"'),
        ("glm4_moe_lite", {"rope_interleave": False}, "rope_interleave to false"),
        ("glm4_moe_lite", {"partial_rotary_factor": 0.5}, "partial_rotary_factor to 0.5"),
        ("lfm2", {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}, "names from conv, full_attention"),
        ("lfm2", {"full_attn_idxs": 2}, "full_attn_idxs to 2"),
        ("lfm3", {"sliding_window": None}, "sliding_window to null"),
        ("lfm3", {"rope_parameters": {"rope_theta": 100.0}}, "a section for full_attention"),
        ("mistral3", {"text_config": {"model_type": "t5"}}, "must be a plain decoder"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(model_type, values, message):
    with pytest.raises(nspeed.CheckpointError, match=message):
        tensor_map_for(Config({"model_type": model_type, **values}, "config.json"))


def test_a_window_is_followed_as_other_tools_write_it(tmp_path):
    CASES["gemma3_text"].prepare(tmp_path)
    source = open_checkpoint(tmp_path)

    def windows(**keys):
        metadata = {**source.metadata, **{f"gemma3.attention.{key}": value for key, value in keys.items()}}
        nodes = build_graph(ModelSource(metadata, source.tensors)).entries[ir.DECODER].nodes
        return [node.attrs.get("window") for node in nodes if node.op == "attention"]

    assert windows(sliding_window_pattern=np.uint32(2)) == [8, None, 8]
    assert windows(sliding_window=np.uint32(0)) == [None, None, None]
    with pytest.raises(nspeed.ModelFileError, match="2 values for 3 blocks"):
        windows(sliding_window_pattern=np.array([True, False]))


@pytest.mark.parametrize("name", ["smollm3-window", "olmo3", "ministral3-window", "lfm2-biases", "lfm2_moe", "lfm3"])
def test_windows_convolutions_and_query_scales_carry_over_between_chunks(tmp_path, name):
    expected = CASES[name].prepare(tmp_path).logits(TOKENS)
    path = nspeed.convert_model(tmp_path, tmp_path / "model.gguf")
    with nspeed.load(path, threads=1) as whole, nspeed.load(path, threads=2, prompt_chunk=3) as chunked:
        np.testing.assert_array_equal(chunked.logits(TOKENS), whole.logits(TOKENS))
        np.testing.assert_allclose(chunked.logits(TOKENS), expected, rtol=0, atol=1e-4)


def test_gemma_2_27b_has_its_published_scale_without_our_key():
    keys = {"block_count": 46, "embedding_length": 4608, "attention.head_count": 32, "attention.key_length": 128}
    hparams = HParams({"general.architecture": "gemma2"} | {f"gemma2.{key}": value for key, value in keys.items()})
    assert score_scale(hparams, 46) == pytest.approx(1 / math.sqrt(144))


@pytest.mark.parametrize("name", ["gemma", "granite", "opt-350m", "bloom-6-heads"])
def test_given_embeddings_enter_where_transformers_takes_them(tmp_path, name):
    reference = CASES[name].prepare(tmp_path).reference
    with torch.no_grad():
        rows = reference.get_input_embeddings()(torch.arange(10, 30))
        expected = reference(inputs_embeds=rows[None]).logits[0, -1].log_softmax(0).max().item()
    with nspeed.load(nspeed.convert_model(tmp_path, tmp_path / "model.gguf"), threads=1) as model:
        found = model.generate(inputs_embeds=rows, max_new_tokens=1, num_beams=2).sequences[0].score
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "glm4_moe", "mistral3", "mpt", "opt-350m"])
def test_verify_passes(tmp_path, name):
    CASES[name].prepare(tmp_path)
    ns_ok("convert", tmp_path, "--verify", "--outfile", tmp_path / "model.gguf")
