"""From the tokens' states to one vector for a text: pooling, and the modules of sentence-transformers after it."""

import logging
import math
from collections.abc import Sequence

from nspeed import ir
from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.tensor_map import TensorMap
from nspeed.errors import ModelFileError
from nspeed.formats.retrieval import POOLING_TYPE

log = logging.getLogger("nspeed")

MODES = ir.POOLINGS
RANK = "rank"  # A classifier scores the text, and pools as its family does.
POOLINGS = (*MODES, RANK)
MAX_LENGTH_KEY = "nspeed.max_length"
DIMENSIONS_KEY = "nspeed.dimensions"
SCORES_KEY = "nspeed.modules.give_score"
FIRST_MODULE = 2  # Modules are numbered as in modules.json, where the transformer and the pooling come first.
MOST_MODULES = 64

_TYPES = {"mean": 1, "cls": 2, "last": 3, RANK: 4}  # llama.cpp's numbers.
_MODES_KEY = "nspeed.pooling"
_COUNT_KEY = "nspeed.modules.count"
_LEAST_NORM = 1e-12  # As in torch's normalize.
_LAYER_NORM_EPS = 1e-5


def module_key(index: int, name: str) -> str:
    return f"nspeed.modules.{index}.{name}"


def set_keys(tensor_map: TensorMap, modes: Sequence[str], module_count: int = 0) -> None:
    """The vectors of several modes are joined. `module_count` is how many modules follow the pooling."""
    if len(modes) == 1 and modes[0] in _TYPES:
        tensor_map.set_keys({POOLING_TYPE: _TYPES[modes[0]]})
    else:
        tensor_map.set_keys({_MODES_KEY: " ".join(modes)})
    tensor_map.set_keys({_COUNT_KEY: module_count})


def stated_mode(hparams: HParams, key: str) -> str | None:
    """The mode that one of llama.cpp's keys has the number of."""
    if not (number := hparams.number(key, 0)):
        return None
    for mode, known in _TYPES.items():
        if number == known:
            return mode
    raise ModelFileError(f"The model's {key} is {number:g}, which is no pooling that nspeed knows. Upgrade nspeed.")


def type_number(mode: str) -> int:
    return _TYPES[mode]


def modes(hparams: HParams, weights: Weights) -> list[str]:
    """Empty if the file does not say. llama.cpp's files of most rerankers show it only by their classifier."""
    stated = stated_mode(hparams, POOLING_TYPE)
    if "cls" in weights or "cls.output" in weights:
        return [RANK]
    return hparams.text(_MODES_KEY, stated or "").split()


def build_vector(g: ir.Builder, states: ir.Value, hparams: HParams, weights: Weights) -> ir.Value:
    if hparams.architecture == "gemma-embedding" and not hparams.has(_COUNT_KEY) and "dense_2" not in weights:
        log.warning(
            "This file lacks EmbeddingGemma's dense layers, so its vectors are not the published model's. "
            "Convert the checkpoint with ns-convert."
        )
    pooled = [g.pool(states, mode) for mode in modes(hparams, weights)]
    x, width = g.concat(pooled) if len(pooled) > 1 else pooled[0], len(pooled) * hparams.width
    for index, kind in enumerate(_modules(hparams, weights), FIRST_MODULE):
        if kind == "dense":
            x, width = _dense(g, x, index, hparams, weights), weights.outputs(f"dense_{index}")
        elif kind == "layer_norm":
            x = g.layer_norm(x, *weights[f"norm_{index}"], eps=_LAYER_NORM_EPS)
        elif kind == "normalize":
            x = g.scale(g.rms_norm(x, None, eps=_LEAST_NORM**2 / width), 1 / math.sqrt(width))
        else:
            raise ModelFileError(f"The model has a module of the unknown kind {kind!r}. Upgrade nspeed.")
    kept = hparams.count(DIMENSIONS_KEY, width)
    return g.split(x, [kept])[0] if kept < width else x


def _modules(hparams: HParams, weights: Weights) -> list[str]:
    if hparams.has(_COUNT_KEY):
        count = min(int(hparams.number(_COUNT_KEY)), MOST_MODULES)
        return [hparams.text(module_key(FIRST_MODULE + at, "kind")) for at in range(count)]
    # llama.cpp's files hold at most these two layers, and its programs normalise what comes out.
    hparams.skip("embedding_length_out", *(f"dense_{index}_feat_{end}" for index in (2, 3) for end in ("in", "out")))
    return [*("dense" for index in (2, 3) if f"dense_{index}" in weights), "normalize"]


def _dense(g: ir.Builder, x: ir.Value, index: int, hparams: HParams, weights: Weights) -> ir.Value:
    out = g.linear(x, *weights[f"dense_{index}"])
    if activation := hparams.text(module_key(index, "activation"), ""):
        out = g.activation(out, activation)
    if not hparams.flag(module_key(index, "residual"), False):
        return out
    return out + (g.linear(x, *weights[name]) if (name := f"dense_{index}_residual") in weights else x)


def map_score(tensor_map: TensorMap, config: Config) -> None:
    """The classifier that transformers gives a language model."""
    tensor_map.linear("cls.output", "score", HParams(tensor_map.metadata).width, 1, bias=False)


def last_token_score(g: ir.Builder, states: ir.Value, hparams: HParams, weights: Weights) -> ir.Value:
    """A language model's score: one logit, or that of "yes" less that of "no"."""
    logits = g.linear(g.pool(states, "last"), *weights["cls.output"])
    if weights.tensors[weights["cls.output"].weight].shape != (2, hparams.width):
        return logits
    yes, no = g.split(logits, [1, 1])
    return yes + g.scale(no, -1)
