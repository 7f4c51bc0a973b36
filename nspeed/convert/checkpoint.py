"""Joins a checkpoint's config, weights and tokenizer into a model that is ready to be written."""

import logging
from os import PathLike
from pathlib import Path

from nspeed import ir
from nspeed.convert import families
from nspeed.convert.binding import bind
from nspeed.convert.config import read_config
from nspeed.convert.hub import checkpoint_folder
from nspeed.convert.shards import read_weights
from nspeed.formats.source import ModelSource

logger = logging.getLogger("nspeed")


def open_checkpoint(
    model: str | PathLike[str],
    *,
    revision: str | None = None,
    token: str | None = None,
    config_file: str | PathLike[str] | None = None,
) -> ModelSource:
    """Check a folder or hub model and describe it in GGUF's terms. `config_file` stands in for its config.json."""
    # Imported here because `build_graph` shares this package and must load quickly.
    from nspeed.convert.tokenizer import tokenizer_metadata

    folder = checkpoint_folder(model, revision=revision, token=token, config_file=config_file)
    config = read_config(folder, config_file)
    layout = families.layout_for(config)
    if config.has("auto_map"):
        logger.warning(
            "The checkpoint's own code is never run: it is read as a standard %s model.", config.text("model_type")
        )
    tensors = bind(layout, read_weights(folder))
    metadata = {**layout.metadata, "general.name": Path(model).resolve().name}
    metadata[ir.GRAPH_KEY] = ir.to_json(families.build_graph(ModelSource(metadata, tensors)))
    metadata |= tokenizer_metadata(folder, tensors["token_embd.weight"].shape[0])
    return ModelSource(metadata, tensors)
