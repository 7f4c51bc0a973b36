"""A family whose towers can come in an mmproj file also converts without them."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from nspeed import ir
from nspeed.convert.config import Config
from nspeed.convert.families import projector_families, tensor_map_for
from nspeed.convert.hparams import TOWERS_KEY
from nspeed.convert.processors import processor_config
from nspeed.convert.tensor_map import TensorMap
from nspeed.errors import OptionError
from nspeed.formats.gguf.metadata import get_str
from nspeed.formats.source import Metadata, ModelSource
from nspeed.media.settings import MEDIA_KEY

log = logging.getLogger("nspeed")

_TOWER_KEYS = (TOWERS_KEY, MEDIA_KEY, "nspeed.vision.", "nspeed.projector.")


def has_optional_towers(metadata: Metadata) -> bool:
    return get_str(metadata, TOWERS_KEY, "") in {family.TOWERS for family in projector_families().values()}


def text_only_map(config: Config) -> TensorMap:
    tensor_map = tensor_map_for(config.without("vision_config"))
    if TOWERS_KEY in tensor_map.metadata:
        raise OptionError(f"A {config.text('model_type')} model always keeps its towers. Leave text_only out.")
    return tensor_map


def usable_map(tensor_map: TensorMap, config: Config, folders: Iterable[Path], stored: Collection[str]) -> TensorMap:
    """Fine-tunes for text often drop the processor's config or the tower, and then convert as text models."""
    if not has_optional_towers(tensor_map.metadata):
        return tensor_map
    text_map = text_only_map(config)
    if not any("vis" in name and name.startswith(text_map.left_out) for name in stored):
        lack = "the weights of its vision tower"
    elif not any(processor_config(folder).has("image_processor") for folder in folders):
        lack = "preprocessor_config.json, which says how its images are prepared"
    else:
        return tensor_map
    log.warning("The checkpoint lacks %s, so the model will take only text.", lack)
    return text_map


def for_llama_cpp(source: ModelSource) -> ModelSource:
    """llama.cpp refuses a model's file that holds a tower."""
    if not has_optional_towers(source.metadata):
        return source
    log.info("The vision tower is left out, as llama.cpp needs. For images, use the model's mmproj file.")
    graph = ir.from_json(get_str(source.metadata, ir.GRAPH_KEY))
    metadata = {key: value for key, value in source.metadata.items() if not key.startswith(_TOWER_KEYS)}
    entries = {name: entry for name, entry in graph.entries.items() if graph.kind(name) is not ir.EntryKind.TOWER}
    metadata[ir.GRAPH_KEY] = ir.to_json(replace(graph, entries=entries))
    tensors = {name: tensor for name, tensor in source.tensors.items() if not name.startswith(("v.", "mm."))}
    return ModelSource(metadata, tensors)
