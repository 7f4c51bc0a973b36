"""The quantizer's options, each declared once. `quantize_model`, the flags of ns-quantize and recipes read this.

To add one, declare it in `QuantizeOptions` and list it in `QuantizeKeywords`. config.py checks how options combine.
"""

# ruff: noqa: RUF009  # `option` makes a dataclass field.

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import partial
from typing import Any, Self, TypeAlias, TypedDict, get_args

from nspeed.errors import OptionError
from nspeed.formats.weights.weight_format import Activations
from nspeed.paths import PathLike
from nspeed.quantize.weight_types import ALL_PRECISIONS, COMPUTE_DTYPES, SCALE_DTYPES, WEIGHT_TYPES
from nspeed.runtime.runner import MAX_STEP_TOKENS
from nspeed.utils.validation import WholeNumber, choose, declarations, flag, is_integer, option, share

Overrides: TypeAlias = Mapping[str, str] | Iterable[str] | str | None

METHODS = ("auto", "rtn", "gptq", "smoothquant", "best")
# Windows of calibration text. rtn reads text only for static activation scales.
USUAL_WINDOWS = {"auto": 24, "rtn": 32, "gptq": 32, "smoothquant": 32, "best": 64}
USUAL_LENGTH = 512
USUAL_ALPHA = 0.5

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,15})?) ?([kmg]i?|)b?", re.IGNORECASE)


def _group_size(name: str, value: Any) -> int:
    if not is_integer(value) or value not in (16, 32, 64, 128, 256, -1, 0):
        raise OptionError(f"{name} cannot be {value!r}. Use 16, 32, 64, 128, 256 or -1 (per channel).")
    return int(value)


def _size(name: str, value: Any) -> int:
    match = _SIZE.fullmatch(value.strip()) if isinstance(value, str) else None
    count = int(Decimal(match[1]) * _UNITS[match[2].lower()]) if match else value
    if not is_integer(count) or count <= 0:
        raise OptionError(f"{name} cannot be {value!r}. Use a number of bytes, or a size such as 900MB or 4.2GB.")
    return int(count)


def _name(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise OptionError(f"{name} cannot be {value!r:.60}. Give a name.")
    return value


def _dataset(name: str, value: Any) -> str:
    return _name(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def _file(name: str, value: Any) -> str:
    if not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise OptionError(f"{name} must be a file, not {value!r:.60}.")
    return str(os.fspath(value))


def _encoding(name: str, value: Any) -> str:
    from nspeed.datasets.text import check_encoding

    check_encoding(_name(name, value))
    return str(value)


def _alpha(name: str, value: Any) -> float | str:
    return "auto" if str(value).lower() == "auto" else share(name, value, ", or auto")


def _one_of(choices: Iterable[str], default: Any, help: str, **details: Any) -> Any:
    return option(default, partial(choose, choices=choices), help, choices=tuple(choices), **details)


# An option's mode says which runs have a use for it.
_format = partial(option, mode="format")
_format_of = partial(_one_of, mode="format")
_text = partial(option, mode="text")
_gptq = partial(option, mode="gptq")
_smoothquant = partial(option, mode="smoothquant")
_search = partial(option, metavar="A", mode="search")


@dataclass(frozen=True)
class QuantizeOptions:
    """Checked values, in the order of ns-quantize's help. `config.Settings` resolves those of the mode "format"."""

    weight_dtype: str | None = _format_of(
        WEIGHT_TYPES,
        None,
        f"{', '.join(WEIGHT_TYPES)}.  [default: int4; for speech, fp16; for an embedder or a reranker, int7]",
        metavar="DTYPE",
    )
    group_size: int = _format(
        0,
        _group_size,
        "Weights per scale. -1 is per channel; 0 is per channel for 8 bits and 128 below.  [default: {default}]",
    )
    alg: str | None = _format_of(("sym", "asym"), None, "asym adds a zero point per group.  [default: sym]")
    scale_dtype: str | None = _format_of(
        SCALE_DTYPES,
        None,
        "fp32, fp16, bf16 or fp8.  [default: fp16, or bf16 where that lacks the range]",
        metavar="DTYPE",
    )
    compute_dtype: str = _format_of(
        ("auto", *COMPUTE_DTYPES),
        "auto",
        "The type that matmuls run in: int8, bf16, fp16 or fp32. auto is int8 where the weights allow it.  "
        "[default: {default}]",
        flags=("--compute_dtype", "--lowp-mode"),
        metavar="DTYPE",
    )
    use_ggml: bool = _format(False, flag, "Write the ggml type that the other flags describe, for llama.cpp too.")
    precision: str | None = _format_of(
        ALL_PRECISIONS, None, f"A name for a set of these flags: {', '.join(ALL_PRECISIONS)}.", metavar="NAME"
    )
    override: Overrides = _format(
        None,
        help="Another weight type, f32 or precision for some matrices, such as '*.ffn_down=int8'. The last match wins.",
        metavar="GLOB=DTYPE",
    )
    act_quant_mode: Activations | None = _format_of(
        get_args(Activations),
        None,
        "Which int8 activations share a scale: PER_TENSOR, PER_IC_BLOCK, PER_BATCH, PER_BATCH_IC_BLOCK or STATIC, "
        "each also with _SYM.  [default: PER_BATCH_IC_BLOCK_SYM]",
        metavar="MODE",
    )

    method: str = _one_of(
        METHODS,
        "auto",
        "auto calibrates below 8 bits, and mixes types within the size that the format gives. rtn rounds at once, "
        "and gptq calibrates, to exactly the named type. best takes longest and loses least.  [default: {default}]",
    )
    target_size: int | None = option(
        None,
        _size,
        "The most that the file may take, such as 900MB. For best, which it implies, or auto.",
        metavar="SIZE",
    )

    calib: str | None = _text(
        None,
        _dataset,
        "Text or chats to calibrate on: a text, JSON, CSV or Parquet file, or a hub data set.  "
        "[default: nspeed's own text]",
        metavar="DATASET",
        is_path=True,
    )
    calib_iters: int | None = _text(
        None,
        WholeNumber(1),
        "Windows of calibration text.  "
        f"[default: {USUAL_WINDOWS['auto']} for auto's mix, {USUAL_WINDOWS['best']} for best, "
        f"otherwise {USUAL_WINDOWS['gptq']}]",
    )
    calib_len: int | None = _text(
        None, WholeNumber(8, MAX_STEP_TOKENS), f"Tokens per window.  [default: {USUAL_LENGTH}]"
    )
    calib_seed: int = _text(0, WholeNumber(0, 2**31), "Seeds the choice of windows.  [default: {default}]")
    calib_shuffle: bool = _text(
        True,
        flag,
        "Draw the windows at random, or take the first ones.  [default: shuffle]",
        flags=("--calib_shuffle/--no_calib_shuffle",),
    )
    calib_field: str | None = _text(
        None, _name, "The rows' field.  [default: text, or the only one with strings]", metavar="NAME"
    )
    calib_config: str | None = _text(None, _name, "A hub data set's config.", metavar="NAME")
    calib_split: str | None = _text(None, _name, "A hub data set's split.  [default: train]", metavar="NAME")
    encoding: str | None = _text(None, _encoding)  # Its flag is the one that several commands share.

    damp: float = _gptq(
        0.01, share, "GPTQ's damping, as a share of the Hessian's mean diagonal.  [default: {default}]", metavar="D"
    )
    act_order: bool = _gptq(
        True, flag, "GPTQ rounds the strongest inputs first.  [default: on]", flags=("--act_order/--no_act_order",)
    )

    recipe: str | None = option(
        None, _file, "Take each matrix's format and method from this file.", metavar="FILE", is_path=True
    )
    save_recipe: PathLike | None = option(
        None, help="Write each matrix's format and method as JSON.", metavar="FILE", is_path=True
    )

    # SmoothQuant's options have IPEX's names.
    alpha: float | str = _smoothquant(
        USUAL_ALPHA,
        _alpha,
        "How much of the inputs' spread smoothquant moves to the weights, from 0 to 1.  [default: {default}]",
        metavar="A|auto",
        choices=("auto",),
    )
    init_alpha: float | None = _search(None, share, f"Where auto starts.  [default: {USUAL_ALPHA}]")
    alpha_min: float = _search(0.0, share, "The least that auto tries.  [default: {default:g}]")
    alpha_max: float = _search(1.0, share, "The most that auto tries.  [default: {default:g}]")
    alpha_step: float = _search(0.1, partial(share, least=0.01), "The step between those.  [default: {default}]")
    shared_criterion: str = _one_of(
        ("min", "mean", "max"),
        "mean",
        "How auto joins the alphas of matrices that read one input.  [default: {default}]",
        mode="search",
    )
    enable_blockwise_loss: bool = option(
        False, flag, "auto judges by each block's output, not the layer's.", mode="search"
    )
    folding: bool = _smoothquant(False, flag, "Smooth only where the scales fold into the op before.")
    act_scales: str | None = _smoothquant(
        None, _file, "Each layer's largest inputs, as .safetensors, .npz, .json or .pt.", metavar="FILE", is_path=True
    )

    named: frozenset[str] = field(default=frozenset(), compare=False)  # Those that were given, even at their defaults.

    @property
    def window_count(self) -> int:
        return self.calib_iters or USUAL_WINDOWS[self.method]

    @property
    def first_alpha(self) -> float:
        """SmoothQuant's alpha, or the one that its search starts from."""
        if not isinstance(self.alpha, str):
            return self.alpha
        return min(max(self.alpha_min, USUAL_ALPHA), self.alpha_max) if self.init_alpha is None else self.init_alpha

    def updated(self, given: Mapping[str, Any]) -> Self:
        """A copy with these values, checked. None unsets an option that has no other default."""
        unset = {name for name, value in given.items() if value is None and getattr(QuantizeOptions, name) is None}
        values = {name: value if name in unset else checked(name, value) for name, value in given.items()}
        return replace(self, **values, named=self.named.union(given) - unset)

    def with_method(self, method: str) -> Self:
        """A copy for the method that runs, with its number of windows spelt out, as a recipe records it."""
        return replace(self, method=method, calib_iters=self.calib_iters or USUAL_WINDOWS[method])

    def __post_init__(self) -> None:
        part = self.calib_field or self.calib_config or self.calib_split
        if self.calib is None and (part or self.encoding or not self.calib_shuffle):
            raise OptionError("A field, config, split, encoding or order applies to a data set. Name one with calib.")
        least, most = self.alpha_min, self.alpha_max
        if least > most:
            raise OptionError(f"alpha_min {least:g} is more than alpha_max {most:g}.")
        if (start := self.init_alpha) is not None and not least <= start <= most:
            raise OptionError(
                f"init_alpha {start:g} is outside the range from alpha_min {least:g} to alpha_max {most:g}."
            )


DECLARED = declarations(QuantizeOptions)
RTN = QuantizeOptions(method="rtn")


def checked(name: str, value: Any) -> Any:
    return DECLARED[name].check(name, value)


def of_mode(values: Mapping[str, Any], *modes: str | None) -> dict[str, Any]:
    """Those of the values whose options have one of these modes, in the declared order."""
    return {name: values[name] for name, declared in DECLARED.items() if declared.mode in modes and name in values}


class QuantizeKeywords(TypedDict, total=False):
    """Tells type checkers what a caller of `quantize_model` may pass. None leaves an option at its default."""

    weight_dtype: str | None
    group_size: int
    alg: str | None
    scale_dtype: str | None
    compute_dtype: str
    use_ggml: bool
    precision: str | None
    override: Overrides
    act_quant_mode: str | None
    method: str | None
    target_size: int | str | None
    calib: PathLike | None
    calib_iters: int | None
    calib_len: int | None
    calib_seed: int | None
    calib_shuffle: bool | None
    calib_field: str | None
    calib_config: str | None
    calib_split: str | None
    encoding: str | None
    damp: float | None
    act_order: bool | None
    recipe: PathLike | None
    save_recipe: PathLike | None
    alpha: float | str | None
    init_alpha: float | None
    alpha_min: float | None
    alpha_max: float | None
    alpha_step: float | None
    shared_criterion: str | None
    enable_blockwise_loss: bool | None
    folding: bool | None
    act_scales: PathLike | None
