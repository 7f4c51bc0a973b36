"""What Ollama's own converters have written, put as llama.cpp's converter would have it.

A key or a tensor that is not known here stays as it is, so the usual checks refuse it by name.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NoReturn

import numpy as np

from nspeed import ir
from nspeed.convert.hparams import ARCHITECTURE_KEY, TOWERS_KEY, HParams, full_key
from nspeed.convert.layers import rope
from nspeed.convert.tokenizer.ggml_vocabulary import tokenizer_kind
from nspeed.errors import ModelFileError
from nspeed.formats.gguf import tokenizer_keys
from nspeed.formats.gguf.metadata import get_str
from nspeed.formats.source import Metadata, MetadataValue, ModelSource

# Ollama's name for a key -> llama.cpp's.
_SPELLINGS = {
    "attention.head_dim": "attention.key_length",
    "norm_top_k_prob": "expert_weights_norm",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling_beta": "attention.temperature_scale",
}
# These do nothing with these values.
_NEUTRAL = {"rope.scaling.extrapolation_factor": [1], "rope.mrope_section": []}
# Its towers lie in the model's own file, as does an MTP layer under the checkpoint's names.
_OTHER_TENSORS = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
_OTHER_KEYS = ("vision.", "audio.", "mm.", "image_token_", "vision_start_", "vision_end_", "spatial_merge_size")
_EPSILON, _SOFT_CAP = "attention.layer_norm_rms_epsilon", "final_logit_softcapping"
_KIND, _FACTOR, _MAGNITUDE = "rope.scaling.type", "rope.scaling.factor", "rope.scaling.attn_factor"
_SECTIONS, _TRUNCATE = "rope.dimension_sections", "rope.scaling.yarn_truncate"
# Ollama tells the sizes of Gemma 3 by their numbers of blocks.
_GEMMA_3_1B, _GEMMA_3_STRETCHED = 26, (34, 48, 62)


class _Model:
    """The architecture's keys without its name in front, and each tensor's name in the file by the one that it gets."""

    def __init__(self, source: ModelSource) -> None:
        self.stored, self.metadata = HParams(source.metadata), source.metadata
        self.architecture = self.stored.architecture
        prefix = f"{self.architecture}."
        self.keys = {key.removeprefix(prefix): self.metadata[key] for key in self.metadata if key.startswith(prefix)}
        self.names = {name: name for name in source.tensors}

    def full_keys(self) -> Metadata:
        named = {f"{self.architecture}.{key}": value for key, value in self.keys.items()}
        return named | {ARCHITECTURE_KEY: self.architecture}

    def set_keys(self, keys: Mapping[str, MetadataValue]) -> None:
        self.keys |= {key: np.float32(value) if isinstance(value, float) else value for key, value in keys.items()}

    def set_absent(self, keys: Mapping[str, MetadataValue]) -> None:
        self.set_keys({key: value for key, value in keys.items() if key not in self.keys})

    def drop(self, *keys: str) -> None:
        for key in keys:
            self.keys.pop(key, None)

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.names)

    def rename(self, endings: Mapping[str, str]) -> None:
        """By the last parts of a name. A tensor keeps its name if the new one is taken."""
        for old, new in endings.items():
            for name in [name for name in self.names if f".{name}".endswith(f".{old}")]:
                if (renamed := name.removesuffix(old) + new) not in self.names:
                    self.names[renamed] = self.names.pop(name)

    def refuse(self, problem: str) -> NoReturn:
        raise ModelFileError(
            f"This {self.stored.architecture} file is from an early converter of Ollama's: {problem}. "
            "Pull the model again, or use llama.cpp's file of it."
        )


def in_llama_cpps_terms(source: ModelSource) -> tuple[ModelSource, Mapping[str, str]]:
    """The model as a build reads it, without its tokenizer, and the name in the file of each of its tensors."""
    model = _Model(source)
    for theirs, ours in _SPELLINGS.items():
        if theirs in model.keys:
            value = model.keys.pop(theirs)
            if not np.array_equal(np.asarray(model.keys.setdefault(ours, value)), np.asarray(value)):
                both = " and ".join(full_key(model.architecture, key) for key in (theirs, ours))
                raise ModelFileError(f"The model's {both} mean the same, and differ. Convert it again.")
    model.drop(*(key for key, neutral in _NEUTRAL.items() if _listed(model.keys.get(key)) == neutral))
    if respell := _FAMILIES.get(model.architecture):
        respell(model)
        model.drop(*(key for key in model.keys if key.startswith(_OTHER_KEYS)))
        model.names = {new: old for new, old in model.names.items() if not new.startswith(_OTHER_TENSORS)}
    replaced = (f"{model.stored.architecture}.", "tokenizer.")
    others = {key: source.metadata[key] for key in source.metadata if not key.startswith(replaced)}
    tensors = {new: source.tensors[old] for new, old in model.names.items()}
    return ModelSource({**others, **model.full_keys()}, tensors), model.names


def with_stored_names(graph: ir.Graph, names: Mapping[str, str]) -> ir.Graph:
    def renamed(node: ir.Node) -> ir.Node:
        return replace(node, weights={role: names[name] for role, name in node.weights.items()})

    entries = {name: replace(entry, nodes=tuple(map(renamed, entry.nodes))) for name, entry in graph.entries.items()}
    return replace(graph, entries=entries)


def without_other_parts(source: ModelSource) -> ModelSource:
    """For a new file: without the towers that Ollama keeps beside the text model, unless the graph reads them."""
    if TOWERS_KEY in source.metadata:
        return source
    entries = ir.from_json(get_str(source.metadata, ir.GRAPH_KEY)).entries.values()
    read = {name for entry in entries for node in entry.nodes for name in node.weights.values()}
    tensors = {name: one for name, one in source.tensors.items() if name in read or not name.startswith(_OTHER_TENSORS)}
    return ModelSource(source.metadata, tensors)


def _listed(value: MetadataValue | None) -> list[object]:
    return list(np.ravel(np.asarray(value)).tolist())


def _llama(model: _Model) -> None:
    if model.stored.has("attention.head_dim"):
        # It counts RoPE's dimensions from the model's width, also where the heads have another size.
        model.keys["rope.dimension_count"] = model.keys["attention.key_length"]


def _gemma_3(model: _Model) -> None:
    stored, has_tower = model.stored, any(name.startswith(_OTHER_TENSORS) for name in model.names)
    if not has_tower and not stored.has("rope.local.freq_base") and stored.has(_EPSILON):
        return
    model.set_absent({_EPSILON: 1e-6, "rope.freq_base": 1e6})  # Ollama's runtime knows these by heart.
    if stored.block_count in _GEMMA_3_STRETCHED and not stored.has(_KIND):
        model.set_absent({_FACTOR: 8.0})
    # The converter that wrote `rope.global.freq_base` put 30 for a config without a cap. Ollama drops the 1B's.
    if (stored.has("rope.global.freq_base") or stored.block_count == _GEMMA_3_1B) and stored.number(_SOFT_CAP, 0) == 30:
        model.set_keys({_SOFT_CAP: 0.0})


def _gemma_4(model: _Model) -> None:
    model.rename({"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale", "layer_scalar": "layer_output_scale.weight"})
    model.drop("attention.global_head_count_kv")
    if tokenizer_kind(model.metadata) != get_str(model.metadata, tokenizer_keys.MODEL, ""):
        model.set_absent({_SOFT_CAP: 0.0})  # To llama.cpp, an absent cap is 30.


def _gpt_oss(model: _Model) -> None:
    if model.has_tensor("ffn_gate_up_exps.weight"):
        model.refuse("the rows of the experts' gate and up matrices alternate in ffn_gate_up_exps")
    model.architecture = "gpt-oss"
    layers = {"attn_out.weight": "attn_output.weight", "attn_out.bias": "attn_output.bias"}
    model.rename(layers | {"attn_sinks": "attn_sinks.weight", "ffn_norm.weight": "post_attention_norm.weight"})
    model.set_absent({_KIND: "yarn"})
    if not model.stored.number(rope.ORIGINAL_LENGTH_KEY, 0):
        length = model.stored.count("context_length") / model.stored.positive(_FACTOR, 1.0)
        model.set_keys({rope.ORIGINAL_LENGTH_KEY: np.float32(round(length))})


def _mistral_3(model: _Model) -> None:
    """It writes a zero, or an empty text, for what the config lacks."""
    stored = model.stored
    optional = (key for key in model.keys if key.startswith("rope.scaling.") or key.endswith("_length"))
    model.drop(*(key for key in optional if key != _TRUNCATE and _listed(model.keys[key]) in ([0], [""])))
    if stored.text(_KIND, "") == "default":
        model.drop(_KIND)
    if stored.has("rope.scaling_beta") and not stored.has(_KIND):
        model.refuse("it lacks YaRN's rope.scaling.type and rope.scaling.factor")
    above, below = (stored.number(f"rope.scaling.{key}", 0) for key in ("mscale", "mscale_all_dim"))
    model.drop("rope.scaling.mscale", "rope.scaling.mscale_all_dim")
    if above and below and stored.text(_KIND, "") == "yarn":
        factor = rope.scaling_factor(stored)
        magnitude = rope.yarn_magnitude(factor, above) / rope.yarn_magnitude(factor)
        model.set_keys({_MAGNITUDE: magnitude, "rope.scaling.yarn_log_multiplier": below})


def _olmo_3(model: _Model) -> None:
    # Under llama.cpp's name for the architecture, only Ollama writes scores for a byte-level vocabulary.
    is_ollamas = model.architecture == "olmo3" or tokenizer_keys.SCORES in model.metadata
    model.architecture = "olmo2"
    if is_ollamas and model.stored.has(_MAGNITUDE) and model.stored.text(_KIND, "") == "yarn":
        # It copies the config's whole magnitude, where the key means what comes on top of YaRN's own.
        usual = rope.yarn_magnitude(rope.scaling_factor(model.stored))
        model.set_keys({_MAGNITUDE: model.stored.number(_MAGNITUDE) / usual})


def _glm_flash(model: _Model) -> None:
    """Its keys for the heads' sizes and for the latent's are the other way round."""
    stored, model.architecture = model.stored, "deepseek2"
    model.drop("attention.key_length_mla", "attention.value_length_mla")
    if model.has_tensor("attn_k_b.weight"):
        latent = stored.count("attention.kv_lora_rank")
        sizes = {"key_length": latent + stored.count("rope.dimension_count"), "value_length": latent}
        sizes |= {f"{key}_mla": stored.count(f"attention.{key}") for key in sizes} | {"head_count_kv": 1}
        model.set_keys({f"attention.{key}": np.uint32(size) for key, size in sizes.items()})


def _take_sections(model: _Model, usual: list[int] | None = None) -> None:
    """M-RoPE's sections go by several names, and lack the fourth."""
    names = (_SECTIONS, "mrope_sections", "rope.mrope_section")
    sections = next((model.keys[key] for key in names if key in model.keys), np.array(usual) if usual else None)
    model.drop(*names, "rope.mrope_interleaved")
    if sections is not None:
        is_short = isinstance(sections, np.ndarray) and sections.shape == (3,)
        model.keys[_SECTIONS] = np.pad(sections, (0, 1)) if is_short else sections


def _qwen_3_vl(model: _Model) -> None:
    _take_sections(model, [24, 20, 20])
    if (taps := model.keys.get("vision.deepstack_visual_indexes")) is not None:
        model.set_absent({"n_deepstack_layers": np.uint32(len(_listed(taps)))})


def _gated_delta(model: _Model) -> None:
    model.rename({"ssm_dt": "ssm_dt.bias"})
    _take_sections(model)
    # It calls Qwen3-Next a Qwen3.5 too, but leaves its value heads in their order.
    is_tiled = model.stored.flag(
        "ssm.v_head_reordered", model.architecture != "qwen3next" and not model.has_tensor("ssm_ba.weight")
    )
    model.drop("ssm.v_head_reordered")
    if not is_tiled:
        model.architecture = "qwen3next"
        if model.stored.architecture != "qwen3next":
            model.drop(_SECTIONS)
    elif model.architecture == "qwen3next":
        model.architecture = "qwen35moe"


def _lfm_2(model: _Model) -> None:
    model.rename({"output_norm.weight": "token_embd_norm.weight"})


def _nemotron_h(model: _Model) -> None:
    model.rename({"ffn_latent_in.weight": "ffn_latent_down.weight", "ffn_latent_out.weight": "ffn_latent_up.weight"})
    if model.architecture == "nemotron_h_omni":
        model.architecture = "nemotron_h_moe" if model.stored.number("expert_count", 0) else "nemotron_h"


_FAMILIES: dict[str, Callable[[_Model], None]] = {
    "llama": _llama,
    "gemma3": _gemma_3,
    "gemma4": _gemma_4,
    "gptoss": _gpt_oss,
    "mistral3": _mistral_3,
    "glm4moelite": _glm_flash,
    **dict.fromkeys(("olmo2", "olmo3"), _olmo_3),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe"), _qwen_3_vl),
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), _gated_delta),
    **dict.fromkeys(("lfm2", "lfm2moe"), _lfm_2),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe", "nemotron_h_omni"), _nemotron_h),
}
