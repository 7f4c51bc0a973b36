"""Makes the graph of a GGUF file that another tool wrote, and refuses one whose arithmetic would come out wrong."""

import numpy as np

from nspeed import ir
from nspeed.convert.families import build_graph
from nspeed.convert.hparams import ARCHITECTURE_KEY, HParams
from nspeed.convert.llama_cpp.ollama import in_llama_cpps_terms, with_stored_names
from nspeed.convert.mmproj.reader import is_mmproj
from nspeed.errors import Error, ModelFileError
from nspeed.formats.gguf.metadata import get_str
from nspeed.formats.source import MetadataValue, ModelSource

_NOT_MODELS = {
    "adapter": "is an adapter (LoRA), not a whole model. Merge it into its base model, and use the result.",
    "imatrix": "is an importance matrix for llama-quantize, not a model. Name the model's file.",
    "mmproj": "is an mmproj file: the projector that brings images to a language model. Name that model's own file, "
    "and keep this one beside it or give it with --mmproj.",
}

# Any build may pass over these: they repeat what the tensors' shapes say, or tune a part that it does not have.
# A key that only one family has is named in its file, with `hparams.skip`.
_HARMLESS = {
    "vocab_size",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "tensor_data_layout",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "rope.scale_linear",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_truncate",
}
# llama.cpp passes over these too. Its converter copies the last two from settings that transformers ignores.
_IGNORED = {"attention.scale", "rope.scaling.yarn_attn_factor", "rope.scaling.yarn_ext_factor"}
# These do nothing at 0.
_SWITCHES = {
    "expert_used_count",
    "expert_group_count",
    "expert_group_used_count",
    "nextn_predict_layers",
    "pooling_type",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "attention.clamp_kqv",
    "attention.max_alibi_bias",
    "attention.sliding_window",
    "rope.scaling.yarn_log_multiplier",
}
# Outside the architecture's own keys, only these change what the weights mean: they are stored rotated.
_ROTATION_PREFIX = "prism.hadamard."


def foreign_graph(source: ModelSource, file_name: str) -> ir.Graph:
    _check_is_model(source, file_name)
    try:
        with np.errstate(all="ignore"):  # The graph's check refuses what is not finite.
            source, stored_names = in_llama_cpps_terms(source)
            graph = build_graph(source, hparams := HParams(source.metadata))
    except Error:
        raise
    except (ArithmeticError, LookupError, ValueError) as error:  # A build computes with whatever the file says.
        raise ModelFileError(
            f"{file_name} is damaged: its settings and the shapes of its tensors make no model ({error}). "
            "Download it again."
        ) from error
    if not any(".ssm_" in name for name in source.tensors):  # Granite 4 has these keys also without Mamba blocks.
        hparams.read.update(key for key in source.metadata if key.startswith(f"{hparams.architecture}.ssm."))
    # The build notes the keys that it reads, so no list of the handled ones has to be kept.
    for key in [key for key in source.metadata if key not in hparams.read]:
        name = key.removeprefix(f"{hparams.architecture}.")
        if key.startswith(_ROTATION_PREFIX) or (name != key and _matters(name, source.metadata[key], hparams, graph)):
            raise ModelFileError(
                f"{file_name} sets {key}, which nspeed's {hparams.architecture} architecture does not follow, "
                "so its output could be wrong. This variant is not supported."
            )
    return with_stored_names(graph, stored_names)


def _check_is_model(source: ModelSource, file_name: str) -> None:
    metadata = source.metadata
    if problem := _NOT_MODELS.get("mmproj" if is_mmproj(metadata) else get_str(metadata, "general.type", "model")):
        raise ModelFileError(f"{file_name} {problem}")
    if not source.tensors:
        holds = "only a vocabulary" if "tokenizer.ggml.tokens" in metadata else "only metadata"
        raise ModelFileError(f"{file_name} holds {holds}, and no weights. Name the whole model's file.")
    if ARCHITECTURE_KEY not in metadata:
        raise ModelFileError(f"{file_name} names no architecture, so it is not a language model.")


def _matters(name: str, value: MetadataValue, hparams: HParams, graph: ir.Graph) -> bool:
    if name in _HARMLESS or name in _IGNORED:
        return False
    if not isinstance(value, np.number):
        return True
    if name == "attention.sliding_window":
        return 0 < float(value) < graph.context_length
    if name == "attention.value_length":
        return bool(value != hparams.number("attention.kv_lora_rank", hparams.head_dim))
    if name == "expert_count":
        return bool(value != 0) and not ir.find(graph.entries[ir.DECODER].nodes, "experts")
    return name not in _SWITCHES or bool(value != 0)
