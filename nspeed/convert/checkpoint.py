"""Joins a checkpoint's config, weights and tokenizer into a model that is ready to be written."""

import json
import logging
import tempfile
from os import PathLike
from pathlib import Path

import numpy as np

from nspeed import ir
from nspeed.convert import families
from nspeed.convert.adapter import read_adapter
from nspeed.convert.binding import bind
from nspeed.convert.config import CONFIG_NAME, Config, read_config
from nspeed.convert.files import open_file
from nspeed.convert.hub import TOKENIZER_FILES, adapter_folder, checkpoint_folder
from nspeed.convert.lora import merge_adapter, with_adapter_vocabulary
from nspeed.convert.own_adapters import add_adapter_folders
from nspeed.convert.processors import media_metadata
from nspeed.convert.quantized.keep import keep_codes
from nspeed.convert.quantized.weights import Weights
from nspeed.convert.tokenizer_files import CHATGLM_CODE, holds_tokenizer
from nspeed.errors import CheckpointError
from nspeed.formats import tokenizer_keys as keys
from nspeed.formats.metadata import get_int, get_ints
from nspeed.formats.source import Metadata, ModelSource

logger = logging.getLogger("nspeed")


def open_checkpoint(
    model: str | PathLike[str],
    *,
    revision: str | None = None,
    token: str | None = None,
    config_file: str | PathLike[str] | None = None,
    lora: str | PathLike[str] | None = None,
    low_precision_checkpoint: str | PathLike[str] | None = None,
    allow_quantized: bool = False,
) -> ModelSource:
    """Check a folder or hub model and describe it in GGUF's terms.

    `config_file` stands in for its config.json, and `lora` names an adapter to merge into it. A checkpoint that is
    quantized, or whose layers `low_precision_checkpoint` replaces, needs `allow_quantized` and keeps its codes.
    """
    adapter = None if lora is None else read_adapter(adapter_folder(lora, token))
    folder = checkpoint_folder(model, revision=revision, token=token, config_file=config_file)
    config = read_config(folder, config_file)
    if adapter:
        config = with_adapter_vocabulary(config, adapter)
    layout = families.layout_for(config)
    if config.has("auto_map"):
        logger.warning(
            "The checkpoint's own code is never run: it is read as a standard %s model.", config.text("model_type")
        )
    weights = Weights.of(folder, config, low_precision_checkpoint)
    if weights.method and not allow_quantized:
        raise CheckpointError(
            f"{model} is already quantized, by {weights.method}, and rounding it again would add to its error. "
            "Import it as it is with ns-convert, or name the unquantized checkpoint."
        )
    if weights.method and adapter:
        raise CheckpointError(
            f"An adapter cannot be merged into {weights.method} weights without rounding them again. "
            "Merge it into the unquantized checkpoint, then use ns-quantize."
        )
    stored = weights.read(layout.base_prefix)
    add_adapter_folders(layout, folder)
    tensors = bind(layout, merge_adapter(adapter, layout, stored) if adapter else stored)
    metadata = {**layout.metadata, "general.name": Path(model).resolve().name}
    metadata[ir.GRAPH_KEY] = ir.to_json(families.build_graph(ModelSource(metadata, tensors)))
    rows = tensors["token_embd.weight"].shape[0]
    if adapter and holds_tokenizer(adapter.folder):
        metadata.update(_read_adapter_tokenizer(adapter.folder, folder, config, rows))
    else:
        metadata.update(_read_tokenizer(folder, config, rows))
    metadata.update(media_metadata(layout, folder))
    if layout.speech:
        metadata.update(layout.speech(folder, metadata))
    source = ModelSource(metadata, tensors)
    return keep_codes(source, weights.method) if weights.method else source


def _read_adapter_tokenizer(folder: Path, base: Path, config: Config, vocab_size: int) -> Metadata:
    """Training may have added tokens, a chat template and an EOS token that the base model's configs do not list."""
    logger.info("The tokenizer is the one that was saved with the adapter.")
    metadata = _read_tokenizer(folder, config, vocab_size, base)
    eos_ids = get_ints(metadata, keys.EOS_IDS)
    if (own := get_int(metadata, keys.EOS_ID, None)) is None or own in eos_ids:
        return metadata
    return {**metadata, keys.EOS_IDS: np.array([*eos_ids, own], np.uint32)}


def _read_tokenizer(folder: Path, config: Config, vocab_size: int, base: Path | None = None) -> Metadata:
    """transformers reads the config.json beside a tokenizer, so one that is replaced or has a BOM needs a copy."""
    # Imported here because `build_graph` shares this package and must load quickly.
    from nspeed.convert.tokenizer import tokenizer_metadata

    if base is None and _holds_plainly(folder / CONFIG_NAME, config):
        return tokenizer_metadata(folder, vocab_size)
    with tempfile.TemporaryDirectory() as copy:
        Path(copy, CONFIG_NAME).write_text(json.dumps(config.values))
        inherited = [base / "generation_config.json"] if base else []
        for path in (*inherited, *(folder / name for name in (*TOKENIZER_FILES, CHATGLM_CODE))):
            if path.exists():
                with open_file(path) as file:
                    Path(copy, path.name).write_bytes(file.readall())
        try:
            return tokenizer_metadata(Path(copy), vocab_size)
        except CheckpointError as error:
            raise CheckpointError(str(error).replace(copy, str(folder))) from None


def _holds_plainly(path: Path, config: Config) -> bool:
    try:
        return bool(json.loads(path.read_text(encoding="utf-8")) == config.values)
    except (OSError, ValueError):
        return False
