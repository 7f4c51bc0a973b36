import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import gguf
import numpy as np
import pytest

from nspeed import ir
from nspeed.convert import build_graph, families, open_checkpoint
from nspeed.convert.config import Config
from nspeed.convert.families import tensor_map_for
from nspeed.convert.tensors import constant
from nspeed.errors import ModelFileError
from nspeed.formats.source import ModelSource
from support.conversion import assert_logits_match
from support.models import vision
from support.models.checkpoints import SIZES, tiny_checkpoint

VARIANTS = [
    *((model_type, {}) for model_type in SIZES),
    ("llama", {"tie_word_embeddings": True}),
    ("llama", {"attention_bias": True}),
    ("llama", {"mlp_bias": True}),
    ("llama", {"head_dim": 24, "num_key_value_heads": 1}),
    ("llama", {"num_key_value_heads": 4, "rms_norm_eps": 0.01}),
    ("llama", {"hidden_size": 72, "num_attention_heads": 6, "intermediate_size": 101, "num_hidden_layers": 3}),
    ("llama", {"vocab_size": 333}),
    *(("llama", {"hidden_act": name}) for name in ("gelu", "gelu_pytorch_tanh", "quick_gelu", "relu", "relu2")),
    ("gpt2", {"tie_word_embeddings": False}),
    ("gpt2", {"n_inner": 77, "activation_function": "gelu", "layer_norm_epsilon": 0.01}),
    ("gpt2", {"scale_attn_weights": False, "n_embd": 24}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_layer": 3}),
    ("gpt2", {"reorder_and_upcast_attn": True}),
    ("gpt_neox", {"use_parallel_residual": False}),
    ("gpt_neox", {"attention_bias": False, "hidden_act": "gelu_fast", "layer_norm_eps": 0.01}),
    ("gpt_neox", {"tie_word_embeddings": True}),
]


@pytest.mark.parametrize(("model_type", "config"), VARIANTS, ids=str)
def test_logits_equal_transformers(tmp_path, model_type, config):
    assert_logits_match(tiny_checkpoint(tmp_path, model_type, **config))


@pytest.mark.parametrize("model_type", SIZES)
def test_tensor_names_are_those_of_the_gguf_package(model_type):
    tensor_map = tensor_map_for(Config({"model_type": model_type}, "config.json"))
    architecture = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}[tensor_map.architecture]
    names = gguf.get_tensor_name_map(architecture, 64)
    for name, source in tensor_map.tensors.items():
        assert names.get_name(tensor_map.base_prefix + source.name, try_suffixes=(".weight", ".bias")) == name


def test_without_our_keys_the_build_does_what_llama_cpp_does(tmp_path):
    source = open_checkpoint(tiny_checkpoint(tmp_path, "gpt_neox"))
    theirs = {key: value for key, value in source.metadata.items() if not key.startswith("nspeed.")}
    nodes = build_graph(ModelSource(theirs, source.tensors)).entries[ir.DECODER].nodes
    assert {node.attrs["kind"] for node in nodes if node.op == "activation"} == {"gelu_tanh"}


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "'mamba' is not supported"),
        ({"llama.block_count": 3}, {}, "lacks the tensor blk.2.attn_norm.weight"),
        ({"llama.attention.head_count": 0}, {}, "head_count is 0"),
        ({"llama.attention.head_count_kv": 4}, {}, "graph is not valid"),
        ({"llama.attention.causal": False}, {}, "not causal"),
        ({"llama.rope.scaling.type": "spiral"}, {}, "'spiral', is not supported"),
        ({"nspeed.towers": "llama"}, {}, "towers of 'llama' are not supported"),
        ({}, {"blk.0.attn_q_norm.weight": constant(np.ones(16))}, "attn_q_norm.weight, which .* does not use"),
        ({}, {"rope_freqs.weight": constant(np.ones(3))}, r"has shape \[3\], not \[8\]"),
    ],
)
def test_a_file_that_the_build_does_not_cover_is_refused(tmp_path, metadata, tensors, message):
    source = open_checkpoint(tiny_checkpoint(tmp_path))
    with pytest.raises(ModelFileError, match=message):
        build_graph(ModelSource({**source.metadata, **metadata}, {**source.tensors, **tensors}))


def test_the_example_in_the_guide_is_a_whole_family(tmp_path, monkeypatch):
    guide = (Path(__file__).parents[2] / "docs" / "adding-a-model.md").read_text()
    family = ModuleType("qwen2")
    exec(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], vars(family))
    monkeypatch.setattr(families, "_families", lambda: {"qwen2": family})
    assert_logits_match(tiny_checkpoint(tmp_path, "qwen2", **SIZES["llama"]))


def test_a_file_finds_its_towers_whatever_their_module_is_called(tmp_path, monkeypatch):
    vision.llava(tmp_path)
    source = open_checkpoint(tmp_path)
    assert source.metadata["nspeed.towers"] == "llava"
    renamed = {f"renamed_{name}": family for name, family in families._families().items()}
    monkeypatch.setattr(families, "_families", lambda: renamed)
    assert ir.to_json(build_graph(source)) == source.metadata[ir.GRAPH_KEY]


def test_building_a_graph_imports_no_heavy_package():
    script = (
        "import sys, nspeed.convert as convert\n"
        "convert.model_types()\n"
        "print(*{'torch', 'transformers', 'huggingface_hub'} & sys.modules.keys())"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.strip() == b""
