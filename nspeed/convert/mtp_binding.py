"""Finds a checkpoint's multi-token prediction (MTP) layer. Many have lost it in fine-tuning, and convert without it."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from nspeed.convert.binding import bind
from nspeed.convert.tensor_map import Source, TensorMap
from nspeed.convert.tensors import CheckpointTensor
from nspeed.errors import CheckpointError
from nspeed.formats.source import ModelSource

log = logging.getLogger("nspeed")


def bind_mtp(tensor_map: TensorMap, stored: Mapping[str, CheckpointTensor]) -> ModelSource:
    """The keys and tensors to lay over the model's, which are none unless the checkpoint has the whole layer."""
    if part := tensor_map.mtp:
        names = tuple(source.name for source in part.tensors.values() if isinstance(source, Source))
        if any(name.endswith(names) for name in stored):
            part.other_prefixes = (tensor_map.base_prefix, *tensor_map.other_prefixes)
            spare = {name: replace(tensor, spare=True) for name, tensor in stored.items()}
            try:
                return ModelSource(part.metadata, bind(part, spare))
            except CheckpointError as error:
                log.warning("The MTP layer is left out, which changes no output. %s", error)
    return ModelSource({}, {})
