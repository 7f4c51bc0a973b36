"""Joins a checkpoint's config, weights and tokenizer into a model that is ready to be written."""

import json
import logging
import tempfile
from os import PathLike
from pathlib import Path

from nspeed import ir
from nspeed.convert import families
from nspeed.convert.binding import bind
from nspeed.convert.config import CONFIG_NAME, Config, read_config
from nspeed.convert.files import open_file
from nspeed.convert.hub import TOKENIZER_FILES, checkpoint_folder
from nspeed.convert.shards import read_weights
from nspeed.errors import CheckpointError
from nspeed.formats.source import Metadata, ModelSource

logger = logging.getLogger("nspeed")


def open_checkpoint(
    model: str | PathLike[str],
    *,
    revision: str | None = None,
    token: str | None = None,
    config_file: str | PathLike[str] | None = None,
) -> ModelSource:
    """Check a folder or hub model and describe it in GGUF's terms. `config_file` stands in for its config.json."""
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
    metadata.update(_read_tokenizer(folder, config, tensors["token_embd.weight"].shape[0]))
    return ModelSource(metadata, tensors)


def _read_tokenizer(folder: Path, config: Config, vocab_size: int) -> Metadata:
    """transformers reads the config.json beside a tokenizer, so one that is replaced or has a BOM needs a copy."""
    # Imported here because `build_graph` shares this package and must load quickly.
    from nspeed.convert.tokenizer import tokenizer_metadata

    if _holds_plainly(folder / CONFIG_NAME, config):
        return tokenizer_metadata(folder, vocab_size)
    with tempfile.TemporaryDirectory() as copy:
        Path(copy, CONFIG_NAME).write_text(json.dumps(config.values))
        for name in TOKENIZER_FILES:
            if (folder / name).exists():
                with open_file(folder / name) as file:
                    Path(copy, name).write_bytes(file.readall())
        try:
            return tokenizer_metadata(Path(copy), vocab_size)
        except CheckpointError as error:
            raise CheckpointError(str(error).replace(copy, str(folder))) from None


def _holds_plainly(path: Path, config: Config) -> bool:
    try:
        return bool(json.loads(path.read_text(encoding="utf-8")) == config.values)
    except (OSError, ValueError):
        return False
