"""Which matrices take the user's way of rounding activations to int8."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeGuard, get_args

from nspeed.errors import OptionError
from nspeed.formats.ggml_packing import is_ggml_block
from nspeed.formats.source import Tensor
from nspeed.formats.weight_format import DEFAULT_ACTIVATIONS, Activations, Format, Tiled
from nspeed.ir import Role
from nspeed.quantize.scheme import GgmlScheme, Scheme
from nspeed.spelling import choose

MODES: tuple[Activations, ...] = get_args(Activations)
# Each expert gets other tokens in each step, so a stack's tokens have scales of their own.
_PER_TOKEN: dict[Activations, Activations] = {
    "per_tensor": "per_batch",
    "per_tensor_sym": "per_batch_sym",
    "per_ic_block": "per_batch_ic_block",
    "per_ic_block_sym": "per_batch_ic_block_sym",
}

_log = logging.getLogger("nspeed")


def parse_mode(mode: object, scheme: Scheme | GgmlScheme) -> Activations:
    if mode is None:
        return DEFAULT_ACTIVATIONS
    chosen = choose("act_quant_mode", mode, MODES)
    require_int8_compute("act_quant_mode", scheme)
    return chosen


def require_int8_compute(option: str, scheme: Scheme | GgmlScheme) -> None:
    if isinstance(scheme, GgmlScheme):
        raise OptionError(f"{option} does not apply to {scheme.name}, since llama.cpp could not run the file.")
    if scheme.compute_dtype != "int8":
        raise OptionError(
            f"{option} needs int8 activations, and these would be {scheme.compute_dtype}. "
            "Use integer weights with compute_dtype int8."
        )


def takes_modes(form: Format) -> TypeGuard[Tiled]:
    return isinstance(form, Tiled) and form.compute == "int8" and not is_ggml_block(form)


def with_mode(
    formats: Mapping[str, Format], mode: Activations, roles: Mapping[str, Role], tensors: Mapping[str, Tensor]
) -> dict[str, Format]:
    """The head keeps the usual mode: its input has the largest outliers, and nothing evens out their rounding."""
    changed, stacks = dict(formats), 0
    for name, form in formats.items():
        if mode != DEFAULT_ACTIVATIONS and roles[name] is Role.LINEAR and takes_modes(form):
            own = _PER_TOKEN.get(mode, mode) if len(tensors[name].shape) > 2 else mode
            changed[name], stacks = replace(form, activations=own), stacks + (own != mode)
    if stacks:
        _log.info(
            "Tokens cannot share scales in the %d stacks of experts or heads: they use %s.", stacks, _PER_TOKEN[mode]
        )
    return changed
