"""Activation scales that were measured elsewhere: each input channel's largest magnitude, by the name of a layer."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import InputError
from nspeed.formats.source import Floats, Tensor
from nspeed.quantize.calibration.input_groups import InputGroup

_NUMBER = "{bid}"
_NUMBERED = re.compile(r"(.*?\.|)(\d{1,6})\.(.+)")
# The gguf package lacks these names of OPT's, since llama.cpp does not run it.
_OTHER_NAMES = {"self_attn.out_proj": "attn_output", "fc1": "ffn_up", "fc2": "ffn_down"}


def group_peaks(
    arrays: Mapping[str, NDArray[Any]], origin: str, groups: Sequence[InputGroup], tensors: Mapping[str, Tensor]
) -> dict[InputGroup, Floats]:
    """For the groups that `arrays` has anything for. Names of other layers, such as the head, are passed over."""
    by_name = {name.removesuffix(".weight"): group for group in groups for name in group.names}
    templates = _templates()
    peaks: dict[InputGroup, Floats] = {}
    for key, values in arrays.items():
        named = [by_name[name] for name in _gguf_names(key.removesuffix(".weight"), templates) if name in by_name]
        if not named:
            continue
        widths = {group: tensors[group.names[0]].shape[-1] for group in named}
        group = next((group for group in named if values.shape == (widths[group],)), None)
        if group is None:
            raise InputError(
                f"{origin} is for another model: {key} has the shape {values.shape}, and that layer has "
                f"{widths[named[0]]} inputs."
            )
        if not ((values >= 0) & (values < 1e25)).all():
            raise InputError(f"{key} in {origin} holds a negative, huge or missing number. It must hold magnitudes.")
        peaks[group] = np.maximum(peaks.get(group, 0), values.astype(np.float32))
    if groups and not peaks:
        raise InputError(
            f"{origin} names no layer of this model. Use the checkpoint's names, or ones like {next(iter(by_name))}."
        )
    return peaks


def _templates() -> dict[str, list[str]]:
    """GGUF's names by a checkpoint's, both whole and from the layer's number on."""
    import gguf

    found = defaultdict(list, {rest: [f"blk.{_NUMBER}.{name}"] for rest, name in _OTHER_NAMES.items()})
    for kind, sources in gguf.TensorNameMap.block_mappings_cfg.items():
        name = gguf.TENSOR_NAMES.get(kind, "")
        for source in sources:
            found[source].append(name)
            if name.startswith("blk."):
                found[source.partition(f"{_NUMBER}.")[2]].append(name)
    return dict(found)


def _gguf_names(key: str, templates: Mapping[str, list[str]]) -> list[str]:
    if not (match := _NUMBERED.fullmatch(key)):
        return [key]
    start, number, rest = match.groups()
    # An image or audio tower numbers its layers too, and may name them alike.
    known = [] if re.search("vis|audio", start) else templates.get(rest, [])
    return [key, *(name.replace(_NUMBER, number) for name in (*templates.get(f"{start}{_NUMBER}.{rest}", []), *known))]
