"""Tells the user what llama.cpp would compute differently in a file that it can load. docs/gguf.md lists the cases."""

import json
from collections.abc import Iterator

import numpy as np

from nspeed import ir
from nspeed.convert.families import build_graph
from nspeed.convert.hparams import ARCHITECTURE_KEY, TOWERS_KEY, HParams, full_key
from nspeed.convert.layers import pooling
from nspeed.convert.llama_cpp_notes import note
from nspeed.errors import Error
from nspeed.formats.retrieval import PADDING_TOKEN
from nspeed.formats.source import ModelSource

_FOLLOW_A_WINDOW = ("gemma2", "gemma3", "gemma4", "gemma-embedding", "gpt-oss", "lfm3", "modern-bert", "olmo2")
_YARN_KEYS = ("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow", "rope.scaling.yarn_truncate")
# llama.cpp's programs take the length from a flag, and the count of modules stands for their kinds.
# A text seldom spells the padding token.
_UNREPORTED = (pooling.MAX_LENGTH_KEY, ".kind", PADDING_TOKEN)
# llama.cpp's own keys that it passes over in just these architectures.
_PASSED_OVER = {
    "attention.scale": ("gemma2", "gemma3", "mpt"),
    "attention.max_alibi_bias": ("falcon", "baichuan"),
    "expert_weights_norm": ("qwen2moe", "qwen3moe", "qwen3next", "olmoe", "lfm2moe"),
    "expert_weights_scale": ("lfm2moe",),
    "attention.clamp_kqv": ("olmoe",),
    "attention.rope_pattern": ("smollm3",),
    "attention.temperature_length": ("mistral3",),
    "rope.freq_base_swa": ("olmo2",),
}


def report_differences(source: ModelSource) -> None:
    if ARCHITECTURE_KEY not in source.metadata or TOWERS_KEY in source.metadata:
        return
    hparams = HParams(source.metadata)
    if (graph := _graph(source, hparams)) is None:
        return
    ignored = [key for key in _ignored_keys(hparams) if key in source.metadata and _graph(source, without=key) != graph]
    found = [f"it ignores {key} ({source.metadata[key]!s:.40})" for key in ignored]
    if found := [*found, *_other_arithmetic(source, hparams)]:
        note(f"llama.cpp will compute this model differently: {'; '.join(found)}. nspeed follows the model.")


def _ignored_keys(hparams: HParams) -> list[str]:
    """`hparams` has served a build."""
    architecture = hparams.architecture
    names = [name for name, architectures in _PASSED_OVER.items() if architecture in architectures]
    names += {"mistral3": _YARN_KEYS[2:], "gpt-oss": _YARN_KEYS[:2]}.get(architecture, _YARN_KEYS)
    names += [] if architecture in _FOLLOW_A_WINDOW else ["attention.sliding_window"]
    ours = sorted(key for key in hparams.read if key.startswith("nspeed.") and not key.endswith(_UNREPORTED))
    return [*ours, *(full_key(architecture, name) for name in names)]


def _graph(source: ModelSource, hparams: HParams | None = None, without: str = "") -> object:
    """A build without a key does what llama.cpp does. A key holds a float32, so closer numbers count as equal."""
    metadata = {name: source.metadata[name] for name in source.metadata if name != without and "tokenizer." not in name}
    try:
        graph = build_graph(ModelSource(metadata, source.tensors), hparams)
    except Error:
        return None
    return json.loads(ir.to_json(graph), parse_float=np.float32)


def _other_arithmetic(source: ModelSource, hparams: HParams) -> Iterator[str]:
    if (
        "cls.output.weight" in source.tensors
        and (types := source.tensors.get("token_types.weight"))
        and types.shape[:-1] > (1,)
    ):
        yield "it gives a document the token type of the query"
    if "rope_factors_long.weight" in source.tensors:
        yield "it picks LongRoPE's factors by the size of its context, not by the length of the text"
    if hparams.architecture == "gemma3" and hparams.number("rope.scaling.attn_factor", 1.0) != 1:
        yield "it applies RoPE's attention factor in the blocks with a window too"
    if hparams.architecture == "gemma4" and (shared := int(hparams.number("attention.shared_kv_layers", 0))):
        sliding = hparams.block_flags("attention.sliding_window_pattern")
        if sliding and sliding[:-shared][-2:] != [True, False]:
            yield "it shares the keys and values of the last two blocks that have any, whatever their types"
    is_yarn = hparams.text("rope.scaling.type", "") == "yarn"
    if hparams.architecture == "gpt-oss" and is_yarn and not hparams.flag(_YARN_KEYS[2], False):
        yield "it rounds the ends of YaRN's ramp to whole dimensions"
    if hparams.architecture == "deepseek2":
        if hparams.number("expert_group_count", 0) > 1 and hparams.number("expert_gating_func", 1) == 1:
            yield "it ranks groups of experts by their best two, not by the best one"
        if np.float32(hparams.number("attention.layer_norm_rms_epsilon")) != np.float32(1e-6):
            yield "it gives the attention's inner norms the epsilon of the others"
