"""What is inferred, limited or refused in the configs of families whose code is not in transformers."""

import logging

import numpy as np
import pytest
from convert.models.cases import own_code

from nspeed import ir
from nspeed.convert import open_checkpoint
from nspeed.convert.config import Config
from nspeed.convert.families import tensor_map_for
from nspeed.convert.hparams import HParams
from nspeed.convert.layers.rope import context_length
from nspeed.convert.llama_cpp.gguf_import import foreign_graph
from nspeed.convert.tensors import as_stored
from nspeed.errors import CheckpointError
from nspeed.formats.source import ModelSource


def tensor_map_of(model_type, **values):
    return tensor_map_for(Config({"model_type": model_type, **values}, "config.json"))


@pytest.mark.parametrize(
    ("values", "alibi", "norm_head"),
    [
        ({"hidden_size": 4096, "vocab_size": 64000}, False, False),
        ({"hidden_size": 5120, "vocab_size": 125696, "max_position_embeddings": 4096}, True, True),
        ({"hidden_size": 5120, "vocab_size": 125696, "alibi": False, "norm_head": False}, False, False),
    ],
)
def test_baichuan_is_known_by_its_sizes_unless_told(values, alibi, norm_head):
    tensor_map = tensor_map_of("baichuan", **values)
    assert bool(tensor_map.metadata["baichuan.attention.max_alibi_bias"]) == alibi
    assert (tensor_map.tensors["output.weight"].arrange is not as_stored) == norm_head


def test_baichuan_13b_from_llama_cpp_gets_alibi_by_its_depth(tmp_path):
    own_code.baichuan("", {}, num_hidden_layers=40, hidden_size=8, intermediate_size=8).prepare(tmp_path)
    source = open_checkpoint(tmp_path)
    theirs = {key: value for key, value in source.metadata.items() if "alibi" not in key and "nspeed" not in key}
    theirs["baichuan.rope.dimension_count"] = np.uint32(2)
    assert ir.to_json(foreign_graph(ModelSource(theirs, source.tensors), "file")) == source.metadata[ir.GRAPH_KEY]


@pytest.mark.parametrize(("ntk", "logn", "length"), [(True, False, 2048), (False, True, 2048), (False, False, 8192)])
def test_qwen_stops_where_its_length_extensions_begin_and_says_so(caplog, ntk, logn, length):
    with caplog.at_level(logging.INFO, "nspeed"):
        tensor_map = tensor_map_of("qwen", seq_length=2048, use_dynamic_ntk=ntk, use_logn_attn=logn)
    assert context_length(HParams(tensor_map.metadata)) == length
    assert ("limited to seq_length" in caplog.text) == (length == 2048)


@pytest.mark.parametrize(("name", "base"), [("THUDM/chatglm2-6b-32k", 1e4), ("THUDM/chatglm3-6b-32k", 16e4)])
def test_rope_ratio_has_the_meaning_of_its_version_and_keeps_the_context(name, base):
    hparams = HParams(tensor_map_of("chatglm", rope_ratio=16, seq_length=32768, _name_or_path=name).metadata)
    assert (hparams.number("rope.freq_base"), context_length(hparams)) == (base, 32768)


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("chatglm", "quantization_bit", 4),
        ("chatglm", "pre_seq_len", 128),
        ("chatglm", "rmsnorm", False),
        ("chatglm", "apply_residual_connection_post_layernorm", True),
        ("qwen", "kv_channels", 64),
        ("baichuan", "num_key_value_heads", 8),
    ],
)
def test_a_setting_that_is_not_followed_is_refused(model_type, key, value):
    with pytest.raises(CheckpointError, match=f"sets {key}"):
        tensor_map_of(model_type, **{key: value})
