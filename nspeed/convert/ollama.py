"""What Ollama's own converter writes, put as llama.cpp's converter would have it."""

from collections import ChainMap

import numpy as np

from nspeed.convert.hparams import HParams, full_key
from nspeed.errors import ModelFileError
from nspeed.formats.source import Metadata, MetadataValue, ModelSource

# Ollama's name for a key -> llama.cpp's.
_SPELLINGS = {
    "attention.head_dim": "attention.key_length",
    "norm_top_k_prob": "expert_weights_norm",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
}
# These do nothing with these values.
_NEUTRAL = {"rope.scaling.extrapolation_factor": [1], "rope.mrope_section": []}
_TOWER_TENSORS, _TOWER_KEYS = ("v.", "mm."), ("gemma3.vision.", "gemma3.mm.")
_GEMMA_3_EPSILON = "attention.layer_norm_rms_epsilon"
_GEMMA_3_SOFT_CAP = "final_logit_softcapping"
# Ollama tells the sizes of Gemma 3 by their numbers of blocks.
_GEMMA_3_1B, _GEMMA_3_STRETCHED = 26, (34, 48, 62)


def in_llama_cpps_terms(source: ModelSource) -> tuple[ModelSource, set[str]]:
    """The model with llama.cpp's keys laid over its own, and those of its own that this takes care of."""
    metadata, tensors, hparams = source.metadata, source.tensors, HParams(source.metadata)
    architecture = hparams.architecture
    added: dict[str, MetadataValue] = {}
    handled = set()
    for theirs, ours in ((full_key(architecture, key) for key in pair) for pair in _SPELLINGS.items()):
        if theirs in metadata:
            if ours in metadata and not np.array_equal(np.asarray(metadata[ours]), np.asarray(metadata[theirs])):
                raise ModelFileError(f"The model's {theirs} and {ours} mean the same, and differ. Convert it again.")
            added[ours] = metadata[theirs]
            handled.add(theirs)
    for name, neutral in _NEUTRAL.items():
        if (key := full_key(architecture, name)) in metadata and np.ravel(
            np.asarray(metadata[key])
        ).tolist() == neutral:
            handled.add(key)
    if architecture == "llama" and hparams.has("attention.head_dim"):
        # It counts RoPE's dimensions from the model's width, also where the heads have another size.
        added["llama.rope.dimension_count"] = metadata["llama.attention.head_dim"]
    if architecture == "gemma3" and _is_ollamas_gemma_3(source, hparams):
        added = {key: value for key, value in _gemma_3_defaults(hparams).items() if key not in metadata} | added
        if _has_false_soft_cap(hparams):
            added[full_key(architecture, _GEMMA_3_SOFT_CAP)] = np.float32(0)
        handled.update(key for key in metadata if key.startswith(_TOWER_KEYS))
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_TOWER_TENSORS)}
    return ModelSource(ChainMap(added, metadata), tensors), handled  # type: ignore[arg-type]  # It is only read.


def _is_ollamas_gemma_3(source: ModelSource, hparams: HParams) -> bool:
    has_tower = any(name.startswith(_TOWER_TENSORS) for name in source.tensors)
    return has_tower or hparams.has("rope.local.freq_base") or not hparams.has(_GEMMA_3_EPSILON)


def _has_false_soft_cap(hparams: HParams) -> bool:
    """The converter that wrote `rope.global.freq_base` put 30 for a config without a cap. Ollama drops the 1B's."""
    is_suspect = hparams.has("rope.global.freq_base") or hparams.block_count == _GEMMA_3_1B
    return is_suspect and hparams.number(_GEMMA_3_SOFT_CAP, 0) == 30


def _gemma_3_defaults(hparams: HParams) -> Metadata:
    """Ollama's runtime knows these by heart."""
    keys = {_GEMMA_3_EPSILON: 1e-6, "rope.freq_base": 1e6}
    if hparams.block_count in _GEMMA_3_STRETCHED and not hparams.has("rope.scaling.type"):
        keys["rope.scaling.factor"] = 8.0
    return {full_key("gemma3", key): np.float32(value) for key, value in keys.items()}
