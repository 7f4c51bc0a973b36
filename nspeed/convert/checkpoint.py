"""Joins a checkpoint's config, weights and tokenizer into a model that is ready to be written."""

import logging
from functools import partial
from os import PathLike
from pathlib import Path

from nspeed import ir
from nspeed.convert import families
from nspeed.convert.binding import as_own_model, bind
from nspeed.convert.config import Config, read_config
from nspeed.convert.hub import adapter_folder, checkpoint_folder
from nspeed.convert.lora.adapter import ADAPTER_CONFIG, Adapter, holds_adapter, read_adapter
from nspeed.convert.lora.builtin_lora import add_adapter_folders
from nspeed.convert.lora.merge import merge_adapter, with_adapter_vocabulary
from nspeed.convert.processors import media_metadata
from nspeed.convert.quantized.keep import keep_codes
from nspeed.convert.quantized.weights import CheckpointWeights
from nspeed.convert.readers.shards import explain_missing, weight_files
from nspeed.convert.side_files import side_files
from nspeed.errors import CheckpointError
from nspeed.formats.source import ModelSource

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
    # Imported here because `build_graph` shares this package and must load quickly.
    from nspeed.convert.tokenizer.export import tokenizer_metadata

    adapter = None if lora is None else read_adapter(adapter_folder(lora, token))
    folder = checkpoint_folder(model, revision=revision, token=token, config_file=config_file)
    config = read_config(folder, config_file)
    _check_adapter_beside(model, folder, config, adapter)
    if adapter:
        config = with_adapter_vocabulary(config, adapter)
    layout = families.layout_for(config)
    if config.has("auto_map"):
        logger.warning(
            "The checkpoint's own code is never run: it is read as a standard %s model.", config.text("model_type")
        )
    weights = CheckpointWeights.of(folder, config, low_precision_checkpoint)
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
    stored = as_own_model(layout, weights.read(layout.base_prefix))
    add_adapter_folders(layout, folder)
    merged = merge_adapter(adapter, layout, stored) if adapter else stored
    tensors = bind(layout, merged, partial(explain_missing, folder, config))
    metadata = {**layout.metadata, "general.name": Path(model).resolve().name}
    metadata[ir.GRAPH_KEY] = ir.to_json(families.build_graph(ModelSource(metadata, tensors)))
    rows = tensors["token_embd.weight"].shape[0]
    with side_files(folder, config, adapter.folder if adapter else None) as beside:
        metadata.update(tokenizer_metadata(beside, rows))
        metadata.update(media_metadata(layout, beside))
        if layout.speech:
            metadata.update(layout.speech(beside, metadata))
    source = ModelSource(metadata, tensors)
    return keep_codes(source, weights.method) if weights.method else source


def _check_adapter_beside(model: str | PathLike[str], folder: Path, config: Config, given: Adapter | None) -> None:
    """transformers would apply it, but a merged model is often saved beside the adapter that it already contains."""
    if holds_adapter(folder) and not (given and given.folder.samefile(folder)):
        weight_files(folder, config)  # A folder with no other weights has an error of its own.
        alone = (
            "move the adapter_* files away"
            if Path(model).is_dir()
            else f'convert the folder from `hf download {model} --exclude "adapter_*" --local-dir FOLDER`'
        )
        raise CheckpointError(
            f"{model} holds both a model's weights and an adapter ({ADAPTER_CONFIG}), which they may contain already. "
            f"To merge it into them: ns-convert {model} --lora {model}. To take the weights as they are, {alone}."
        )
