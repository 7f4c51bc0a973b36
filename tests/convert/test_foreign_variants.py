"""A file whose arithmetic nspeed would get wrong is refused, and one that only says more is not."""

import numpy as np
import pytest

import nspeed
from nspeed.api.load import open_model_file
from support.models.checkpoints import tiny_checkpoint
from support.weights.foreign_files import add_vocabulary, foreign_file
from support.weights.gguf_files import package_file

REFUSED = {
    "expert_count|ffn_gate_inp": lambda writer: writer.add_expert_count(8),
    "sets llama.final_logit_softcapping": lambda writer: writer.add_final_logit_softcapping(30.0),
    "sets llama.new_key": lambda writer: writer.add_uint32("llama.new_key", 0),
    "not causal": lambda writer: writer.add_causal_attention(False),
    "is an adapter": lambda writer: writer.add_type("adapter"),
    "projector": lambda writer: writer.add_type("mmproj"),
    "tensor blk.0.attn_q_norm.weight": lambda writer: writer.add_tensor("blk.0.attn_q_norm.weight", np.ones(16, "f4")),
    "lacks the tensor blk.2": lambda writer: writer.add_block_count(3),
    "head_count is 0": lambda writer: writer.add_head_count(0),
    "head_count_kv is not a whole number": lambda writer: writer.add_head_count_kv([2, 4]),
    "freq_base is 0": lambda writer: writer.add_rope_freq_base(0.0),
    "freq_base is nan": lambda writer: writer.add_rope_freq_base(float("nan")),
    "dimension_count is 4000000000": lambda writer: writer.add_rope_dimension_count(4_000_000_000),
    "block_count is 4000000000, and the limit": lambda writer: writer.add_block_count(4_000_000_000),
    "head_count is 4000000000, and the limit": lambda writer: writer.add_head_count(4_000_000_000),
    "key_length is 4000000000, and the limit": lambda writer: writer.add_key_length(4_000_000_000),
    "damaged.*division by zero": lambda writer: (
        writer.add_string("llama.rope.scaling.type", "yarn"),
        writer.add_rope_freq_base(1.0),
    ),
    "scaling.factor is inf": lambda writer: writer.add_rope_scaling_factor(float("inf")),
    "rope_freqs.weight holds": lambda writer: writer.add_tensor("rope_freqs.weight", np.zeros(8, "f4")),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.mark.parametrize("message", REFUSED)
def test_the_cause_is_named(checkpoint, tmp_path, message):
    with pytest.raises(nspeed.Error, match=message):
        nspeed.load(foreign_file(tmp_path / "m.gguf", checkpoint, edit=REFUSED[message]), threads=1)


def test_a_vocabulary_alone_is_no_model(checkpoint, tmp_path):
    path = package_file(tmp_path / "m.gguf", lambda writer: add_vocabulary(writer, checkpoint, "gpt-2"), "llama")
    with pytest.raises(nspeed.Error, match="only a vocabulary"):
        nspeed.load(path)


def test_keys_that_change_nothing_are_passed_over(checkpoint, tmp_path):
    def edit(writer):
        writer.add_expert_count(0)
        writer.add_sliding_window(512)
        writer.add_key_length(16)
        writer.add_value_length(16)
        writer.add_string("quantize.imatrix.file", "imatrix.dat")

    with (
        open_model_file(foreign_file(tmp_path / "plain.gguf", checkpoint)) as plain,
        open_model_file(foreign_file(tmp_path / "wordy.gguf", checkpoint, edit=edit)) as wordy,
    ):
        assert wordy.graph == plain.graph
