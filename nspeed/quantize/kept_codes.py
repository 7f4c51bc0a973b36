"""Matrices that were published with few bits, as gpt-oss's experts were. Rounding them again only adds error."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from nspeed.formats.save import QuantizedTensor, file_bytes, matrix_roles
from nspeed.formats.source import ModelSource, Tensor
from nspeed.formats.weights.ggml_blocks import BLOCK_FORMATS
from nspeed.formats.weights.weight_format import Plain, Tiled
from nspeed.quantize.config import GgmlScheme, Settings
from nspeed.quantize.recipe import Recipe

_log = logging.getLogger("nspeed")


def with_kept_codes(source: ModelSource, request: Settings | Recipe, target_size: int | None) -> ModelSource:
    """The source in which only the matrices that keep their codes are still quantized, and so have no `Choice`."""
    coded = {name: one for name, one in source.tensors.items() if isinstance(one, QuantizedTensor)}
    if not coded:
        return source
    if isinstance(request, Recipe):
        kept = _kept_by_recipe(coded, request)
    else:
        kept = _kept_by_settings(coded, request) if _fits(source, request, target_size) else {}
    if kept:
        _log.info("%d matrices keep the %s codes that they were published with.", len(kept), _label(kept))
    if others := {name: one for name, one in coded.items() if name not in kept}:
        _log.warning(
            "%d matrices were published as %s, and the options store them in another format. "
            "They are closest to the original as they are, which is the default.",
            len(others),
            _label(others),
        )
    floats = {name: Tensor(one.shape, one.rows, matrix_rows=one.matrix_rows) for name, one in others.items()}
    return ModelSource(source.metadata, {**source.tensors, **floats, **kept})


def _fits(source: ModelSource, settings: Settings, target_size: int | None) -> bool:
    """Whether the size leaves the other matrices their usual bits."""
    return not target_size or file_bytes(source, dict.fromkeys(matrix_roles(source), settings.format)) <= target_size


def _kept_by_settings(coded: Mapping[str, QuantizedTensor], settings: Settings) -> dict[str, QuantizedTensor]:
    form = settings.format
    return {
        name: _beside(form, one, for_llama_cpp=isinstance(settings.scheme, GgmlScheme))
        for name, one in coded.items()
        if isinstance(form, Tiled)
        and form.bits >= one.format.bits
        and not any(override.matches(name) for override in settings.overrides)
    }


def _kept_by_recipe(coded: Mapping[str, QuantizedTensor], recipe: Recipe) -> dict[str, QuantizedTensor]:
    usual = Counter(recipe.formats.values()).most_common(1)
    return {
        name: _beside(usual[0][0], one, for_llama_cpp=recipe.file_type is not None)
        for name, one in coded.items()
        if usual and name not in recipe.choices
    }


def _beside(others: Tiled | Plain, tensor: QuantizedTensor, *, for_llama_cpp: bool) -> QuantizedTensor:
    """The same codes, in the layout and the compute type of the other matrices."""
    form = tensor.format
    return replace(
        tensor, format=BLOCK_FORMATS[form.name.upper()] if for_llama_cpp else replace(form, compute=others.compute)
    )


def _label(tensors: Mapping[str, QuantizedTensor]) -> str:
    return next(iter(tensors.values())).format.name.upper()
