"""neural-speed's options, as those of `load`, `generate` and `quantize_model`."""

import logging
from collections.abc import Mapping
from typing import Any

from nspeed.errors import OptionError
from nspeed.runtime.options import UNTIL_THE_END, GenerationOptions

log = logging.getLogger("nspeed")

DEFAULT_CONTEXT = 1024

_LOADING = {"threads": "threads", "n_batch": "prompt_chunk", "memory_dtype": "memory_dtype"}
LASTING = (*_LOADING, "ctx_size", "n_keep")  # They describe the model's memory, so they hold from then on.
_PADDING = ("pad_token", "pad_token_id", "padding_side", "ignore_padding", "attention_mask")
# These sized or tuned neural-speed's buffers.
_NEEDLESS = ("continuous_batching", "max_request_num", "scratch_size_ratio", "n_discard", "shift_roped_k", "use_cache")

# neural-speed's greedy and beam search have no repetition penalty, whatever its default says.
_SAMPLING = {"repetition_penalty": 1.1, "top_k": 40, "top_p": 0.95, "temperature": 0.8, "min_p": 0.0}
_QUANTIZING = {"weight_dtype": "int4", "alg": "sym", "group_size": 32, "scale_dtype": "fp32", "compute_dtype": "int8"}


def known(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set. neural-speed drops a misspelt one in silence."""
    names = [*LASTING, *_PADDING, *_NEEDLESS, *GenerationOptions.__annotations__]
    for name in options:
        if name not in names:
            raise OptionError(f"{name!r} is not an option. The options are {', '.join(names)}.")
    _note_unused([name for name in _NEEDLESS if name in options], "nspeed manages its cache and batches itself")
    return {name: value for name, value in options.items() if value is not None}


def load_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {ours: options[theirs] for theirs, ours in _LOADING.items() if theirs in options}


def generation_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """neural-speed programs often set options of a mode that they do not use, which `generate` would refuse."""
    given = {name: options[name] for name in GenerationOptions.__annotations__ if name in options}
    given.setdefault("ignore_generation_config", True)  # neural-speed never reads it.
    if given.get("seed") == -1:
        del given["seed"]
    if given.get("temperature") == 0:
        given["do_sample"] = False
    unused = []
    if given.get("do_sample"):
        given = _SAMPLING | given
        unused += ["num_beams", "length_penalty", "early_stopping"]
    else:
        unused += ["temperature", "top_p", "min_p", "seed"] + ["top_k"] * (not given.get("penalty_alpha"))
        unused += ["length_penalty", "early_stopping"] * (given.get("num_beams", 1) == 1)
    _note_unused(
        [name for name in unused if given.pop(name, None) is not None], "this kind of search has no use for it"
    )
    for name in ("logprobs", "prompt_logprobs", "num_return_sequences"):
        if given.get(name, 0) > (name == "num_return_sequences"):
            raise OptionError(f"This generate returns one list of ids for each prompt. For {name}, use nspeed.load.")
    if "max_length" not in given:
        given.setdefault("max_new_tokens", UNTIL_THE_END)
    if not given.get("penalty_alpha") and given.get("num_beams", 1) == 1:
        given.setdefault("keep", options.get("n_keep", 0))
    return given


def quantize_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """neural-speed's defaults do not fit every weight type, and there it falls back to what does."""
    values = _QUANTIZING | dict(options)
    if values["compute_dtype"] == "int8":
        values["compute_dtype"] = "auto"
    if values.get("use_ggml"):
        values |= {"scale_dtype": None, "compute_dtype": "auto"}
    return values


def _note_unused(names: list[str], reason: str) -> None:
    for name in names:
        log.info("%s has no effect: %s.", name, reason)
