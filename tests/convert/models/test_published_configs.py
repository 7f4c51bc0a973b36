"""Real configs give a valid graph, and one that leaves a key out gets transformers' default."""

import json

import numpy as np
import pytest
import transformers

from nspeed import ir
from nspeed.convert import build_graph, model_types
from nspeed.convert.binding import bind
from nspeed.convert.config import Config
from nspeed.convert.families import tensor_map_for
from nspeed.convert.mmproj.text_only import has_optional_towers
from nspeed.convert.mtp_binding import bind_mtp
from nspeed.convert.retrieval.mapping import map_retrieval
from nspeed.formats.source import ModelSource
from support.models.empty_checkpoints import empty_checkpoint

# The context length of each.
CONFIGS = {
    "baichuan-13b": 4096,
    "baichuan2-7b": 4096,
    "chatglm-6b": 2048,
    "chatglm2-6b": 32768,
    "chatglm3-6b": 8192,
    "deepseek-v2": 163840,
    "deepseek-v3": 163840,
    "falcon-40b": 2048,
    "gemma-2-2b": 8192,
    "gemma-2b": 8192,
    "genz-70b-gptq": 4096,
    "glm-4-9b": 8192,
    "llama-2-70b": 4096,
    "llama-2-7b": 2048,
    "llama-3-8b": 8192,
    "llama-3.1-8b": 131072,
    "llama-3.2-1b": 131072,
    "mistral-7b": 32768,
    "mixtral-8x7b": 32768,
    "mpt-7b": 2048,
    "phi-2": 2048,
    "phi-3-mini-128k": 131072,
    "qwen-7b": 8192,
    "qwen2.5-0.5b": 32768,
    "stablelm-3b": 4096,
    "wizardcoder-15b-starcoder": 8192,
    "reduced/baichuan-13b-class": 4096,
    "reduced/bloom": 4096,
    "reduced/falcon-7b": 2048,
    "reduced/gpt-j-6b": 2048,
    "reduced/gpt-neox-20b": 2048,
    "reduced/jamba": 262144,
    "reduced/opt-1.3b": 2048,
    "reduced/phi-3-mini-4k": 4096,
    "reduced/starcoder": 8192,
    "reduced/yuan2": 8192,
}
WITH_MTP = ("Qwen3.5-0.8B", "Qwen3.5-27B", "Qwen3.5-35B-A3B", "Qwen3-Next-80B-A3B-Thinking")
CURRENT_CONFIGS = {
    **dict.fromkeys(WITH_MTP, 262144),
    "Devstral-Small-2-24B-Instruct": 393216,
    "gemma-3-4b-it": 131072,
    "gemma-4-26B-A4B": 262144,
    "Gemma-4-26B-A4B-NVFP4": 262144,
    "gemma-4-E2B-it": 131072,
    "gpt-oss-20b": 131072,
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": 262144,
    "Olmo-3.1-32B-Instruct": 65536,
    "Qwen3-VL-2B-Instruct": 262144,
}
EMBEDDERS = {"bge-large-en", "bge-reranker-v2-m3", "Qwen3-Embedding-8B"}


def graph_of(path):
    tensor_map = tensor_map_for(Config(json.loads(path.read_text()), path.name))
    stored = empty_checkpoint(tensor_map)
    mtp = bind_mtp(tensor_map, empty_checkpoint(tensor_map.mtp) if tensor_map.mtp else {})
    graph = build_graph(ModelSource(tensor_map.metadata | mtp.metadata, bind(tensor_map, stored) | mtp.tensors))
    return ir.from_json(ir.to_json(graph))


@pytest.mark.parametrize(("name", "context_length"), CONFIGS.items())
def test_a_published_config_gives_a_valid_graph(shared_data, name, context_length):
    assert graph_of(shared_data / "configs" / f"{name}.json").context_length == context_length


@pytest.mark.parametrize(("name", "context_length"), CURRENT_CONFIGS.items())
def test_a_current_config_gives_a_valid_graph(shared_data, name, context_length):
    graph = graph_of(shared_data / "current" / "configs" / f"{name}.json")
    assert graph.context_length == context_length
    assert (ir.MTP in graph.entries) == (name in WITH_MTP)


@pytest.mark.parametrize(
    ("name", "pooling", "output", "width", "length"),
    [
        ("bge-large-en", "cls", ir.EMBEDDING, 1024, 512),
        ("Qwen3-Embedding-8B", "last", ir.EMBEDDING, 4096, 40960),
        ("bge-reranker-v2-m3", None, ir.SCORE, 1, 8192),
    ],
)
def test_a_published_embedder_or_reranker_gives_a_valid_graph(
    shared_data, tmp_path, name, pooling, output, width, length
):
    config = Config(json.loads((shared_data / "current" / "configs" / f"{name}.json").read_text()), name)
    map_retrieval(tensor_map := tensor_map_for(config), config, tmp_path, pooling)
    tensors = bind(tensor_map, empty_checkpoint(tensor_map))
    graph = build_graph(ModelSource(tensor_map.metadata, tensors))
    widths = ir.infer_widths(graph.pooled, {name: tensor.shape for name, tensor in tensors.items()})
    assert (widths[graph.pooled.outputs[output]], graph.context_length) == (width, length)


def test_no_full_size_config_is_left_out(shared_data):
    names = {path.stem for path in (shared_data / "configs").glob("*.json") if "quantize_config" not in path.name}
    assert names <= CONFIGS.keys()
    assert {path.stem for path in (shared_data / "current" / "configs").glob("*.json")} <= {
        *CURRENT_CONFIGS,
        *EMBEDDERS,
    }


@pytest.mark.parametrize("model_type", [name for name in model_types() if name in transformers.CONFIG_MAPPING])
def test_defaults_are_those_of_transformers(model_type):
    def described(values):
        tensor_map = tensor_map_for(Config(values, "config.json"))
        keys = {key: np.asarray(value).tolist() for key, value in tensor_map.metadata.items()}
        return keys, tensor_map.tied, {name: tensor.shape for name, tensor in empty_checkpoint(tensor_map).items()}

    least = {"model_type": model_type}
    with_tower = least | {"vision_config": {}}  # A family whose tower is optional has none without this section.
    if has_optional_towers(tensor_map_for(Config(with_tower, "config.json")).metadata):
        least = with_tower
    assert described(least) == described(transformers.AutoConfig.for_model(**least).to_dict())
