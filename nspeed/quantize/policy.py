"""Which format each matrix gets."""

import logging
import re
from collections import Counter
from collections.abc import Mapping

from nspeed.errors import OptionError
from nspeed.formats.save import matrix_roles
from nspeed.formats.source import ModelSource
from nspeed.formats.weights.ggml_blocks import is_ggml_block
from nspeed.formats.weights.weight_format import Format, Plain, Tiled
from nspeed.ir import Role
from nspeed.quantize import weight_types
from nspeed.quantize.config import Settings
from nspeed.quantize.ggml_policy import FILE_TYPES, fitted, ggml_formats, main_format
from nspeed.quantize.scheme import GgmlScheme, Override, with_mode

_log = logging.getLogger("nspeed")


def choose_formats(source: ModelSource, settings: Settings) -> dict[str, Format]:
    roles = matrix_roles(source)
    if isinstance(settings.scheme, GgmlScheme):
        formats = ggml_formats(settings.scheme.name, roles)
    else:
        formats = {name: _for_role(role, settings.format) for name, role in roles.items()}
    for override in settings.overrides:
        formats |= _overridden(override, roles)
    if isinstance(settings.scheme, GgmlScheme) and (ours := _in_own_formats(formats)):
        _log.warning(
            "llama.cpp will not run this file: an override gives %s the format %s, which only nspeed has.",
            ours[0] if len(ours) == 1 else f"{ours[0]} and {len(ours) - 1} more",
            formats[ours[0]].label,
        )
    return _with_whole_blocks(with_mode(formats, settings.activations, roles, source.tensors), source)


def file_type(settings: Settings, formats: Mapping[str, Format]) -> int | None:
    """llama.cpp's number for the kind of file, if it is one of ggml's quantized ones."""
    if isinstance(settings.scheme, GgmlScheme) and not _in_own_formats(formats):
        return FILE_TYPES[settings.scheme.name]
    return None


def _for_role(role: Role, form: Format) -> Format:
    if role is Role.LINEAR or isinstance(form, Plain):
        return form
    scale = "f16" if form.scale == "e8m0" else form.scale  # A power of two would waste up to one of the eight bits.
    return weight_types.describe("int8", weight_types.VOCABULARY_GROUP, False, scale, form.compute)


def _overridden(override: Override, roles: Mapping[str, Role]) -> dict[str, Format]:
    formats: dict[str, Format] = {}
    for name in filter(override.matches, roles):
        scheme = override.scheme if roles[name] is Role.LINEAR else override.vocabulary_scheme
        formats[name] = main_format(scheme.name) if isinstance(scheme, GgmlScheme) else scheme.format
    if not formats:
        kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in roles)
        raise OptionError(f"The override {override.pattern!r} matches no matrix. This model has {', '.join(kinds)}.")
    return formats


def _in_own_formats(formats: Mapping[str, Format]) -> list[str]:
    return [name for name, form in formats.items() if isinstance(form, Tiled) and not is_ggml_block(form)]


def _with_whole_blocks(formats: Mapping[str, Format], source: ModelSource) -> dict[str, Format]:
    fitting, changes = dict(formats), Counter[tuple[str, int, str]]()
    for name, form in formats.items():
        columns = source.tensors[name].shape[-1]
        if is_ggml_block(form) and (other := fitted(form, columns)) != form:
            fitting[name] = other
            changes[form.name, columns, other.name if isinstance(other, Tiled) else other.label] += 1
    for (wanted, columns, taken), count in changes.items():
        matrices = "1 matrix is" if count == 1 else f"{count} matrices are"
        _log.info("Rows of %d values are not whole %s blocks, so %s stored as %s.", columns, wanted, matrices, taken)
    return fitting
