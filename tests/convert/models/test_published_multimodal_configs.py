"""The published sizes of Llama 3.2 Vision and Phi-4-multimodal place transformers' tensors in a valid graph."""

import pytest
import torch
import transformers

from nspeed import ir
from nspeed.convert import build_graph
from nspeed.convert.binding import bind
from nspeed.convert.config import Config
from nspeed.convert.families import tensor_map_for
from nspeed.convert.tensors import CheckpointTensor
from nspeed.formats.source import ModelSource
from support.models.multimodal import microsoft_name

PHI = {"num_attention_heads": 24, "num_key_value_heads": 8, "partial_rotary_factor": 0.75, "sliding_window": 262144}
PHI |= {"tie_word_embeddings": True, "num_hidden_layers": 2}
CONFORMER = {"attention_dim": 1024, "attention_heads": 16, "linear_units": 1536, "num_blocks": 24, "chunk_size": -1}
CONFORMER |= {"causal": True, "batch_norm": False, "input_layer": "nemo_conv", "ext_pw_kernel_size": 1}
CONFORMER["nemo_conv_settings"] = {"conv_channels": 1024}
CONFORMER["relative_attention_bias_args"] = {"t5_bias_max_distance": 500, "type": "t5"}
RANKS = {"vision": 256, "speech": 320}


def shapes_of(kind, config):
    with torch.device("meta"):
        return {name: tuple(tensor.shape) for name, tensor in kind(config).state_dict().items()}


def graph_of(values, shapes):
    layout = tensor_map_for(Config(values, "config.json"))
    stored = {
        name: CheckpointTensor(shape, lambda start, stop: torch.ones(stop - start).numpy(), None, "F32")
        for name, shape in shapes.items()
    }
    return build_graph(ModelSource(layout.metadata, bind(layout, stored)))


@pytest.mark.parametrize("published_names", [True, False])
def test_llama_3_2_vision_11b(published_names):
    shapes = shapes_of(transformers.MllamaForConditionalGeneration, transformers.MllamaConfig())
    for held, published in (("model.language_model.", "language_model.model."), ("lm_head", "language_model.lm_head")):
        shapes = {name.replace(held, published) if published_names else name: one for name, one in shapes.items()}
    shapes = {name.removeprefix("model.") if published_names else name: one for name, one in shapes.items()}
    graph = graph_of({"model_type": "mllama", "vision_config": {"attention_heads": 16, "image_size": 448}}, shapes)
    assert (
        sum(
            node.op == "cross_attention" for node in graph.of_kind(ir.EntryKind.MODALITY_DECODER)["image_decoder"].nodes
        )
        == 8
    )


def test_phi_4_multimodal_as_microsoft_publishes_it():
    config = transformers.Phi4MultimodalConfig(**PHI, audio_config={"bias_max_distance": 500})
    held = shapes_of(transformers.Phi4MultimodalForCausalLM, config)
    shapes = {microsoft_name(name): shape for name, shape in held.items() if name != "lm_head.weight"}
    for name, shape in list(shapes.items()):
        for adapter, rank in RANKS.items() if "base_layer" in name else ():
            shapes[name.replace("base_layer", f"lora_A.{adapter}")] = rank, shape[1]
            shapes[name.replace("base_layer", f"lora_B.{adapter}")] = shape[0], rank
    loras = {f"{adapter}_lora": {"r": rank, "lora_alpha": 2 * rank} for adapter, rank in RANKS.items()}
    graph = graph_of({"model_type": "phi4mm", "audio_processor": {"config": CONFORMER}, **PHI, **loras}, shapes)
    assert list(graph.of_kind(ir.EntryKind.MODALITY_DECODER)) == ["image_decoder", "audio_decoder"]
