"""Joins a checkpoint's config, weights and tokenizer into a model that is ready to be written."""

import logging
from functools import partial
from pathlib import Path

from nspeed import ir
from nspeed.convert import families
from nspeed.convert.binding import as_own_model, bind
from nspeed.convert.config import Config, read_config
from nspeed.convert.hub import adapter_folder, checkpoint_folder
from nspeed.convert.lora.adapter import ADAPTER_CONFIG, Adapter, holds_adapter, read_adapter
from nspeed.convert.lora.builtin_lora import add_adapter_folders
from nspeed.convert.lora.merge import merge_adapter, with_adapter_vocabulary
from nspeed.convert.mmproj.text_only import text_only_map, usable_map
from nspeed.convert.mtp_binding import bind_mtp
from nspeed.convert.nearest import as_family, require_family
from nspeed.convert.processors import media_metadata
from nspeed.convert.quantized.keep_codes import keep_codes
from nspeed.convert.quantized.methods import quantization_method, state_dict_method, unpacked_weights
from nspeed.convert.readers.shards import explain_missing, read_weights, weight_files
from nspeed.convert.retrieval.pipeline import transformer_folder
from nspeed.convert.side_files import side_files
from nspeed.errors import CheckpointError
from nspeed.formats.source import ModelSource
from nspeed.paths import PathLike
from nspeed.utils.platform.shell import quoted

log = logging.getLogger("nspeed")


def open_checkpoint(
    model: PathLike,
    *,
    revision: str | None = None,
    token: str | None = None,
    config_file: PathLike | None = None,
    lora: PathLike | None = None,
    low_precision_checkpoint: PathLike | None = None,
    allow_quantized: bool = False,
    like: str | None = None,
    text_only: bool = False,
    pooling: str | None = None,
) -> ModelSource:
    """Check a folder or hub model and describe it in GGUF's terms.

    `config_file` stands in for its config.json, and `lora` names an adapter to merge into it. A checkpoint that is
    quantized, or whose layers `low_precision_checkpoint` replaces, needs `allow_quantized` and keeps its codes.
    Without that, fp8 is read as floats, and MXFP4 kept. `like` is the family to read it as, for the caller to verify.
    `text_only` leaves a vision tower out. `pooling` is for an embedder or a reranker that does not say how it pools.
    """
    # Imported here because `build_graph` shares this package and must load quickly.
    from nspeed.convert.retrieval.mapping import map_retrieval
    from nspeed.convert.tokenizer.to_gguf import tokenizer_metadata

    adapter = None if lora is None else read_adapter(adapter_folder(lora, token))
    root = checkpoint_folder(model, revision=revision, token=token, config_file=config_file, like=like)
    folder = transformer_folder(root)
    config = read_config(folder, config_file)
    _check_adapter_beside(model, folder, config, adapter)
    require_family(as_family(config, like), partial(read_weights, folder, config))
    map_for = text_only_map if text_only else families.tensor_map_for
    if adapter:
        config = with_adapter_vocabulary(config, map_for(as_family(config, like)), adapter)
    tensor_map = map_for(as_family(config, like))
    retrieval = map_retrieval(tensor_map, as_family(config, like), root, pooling)
    if config.has("auto_map"):
        log.warning(
            "The checkpoint's own code is never run: it is read as a standard %s model.",
            like or config.text("model_type"),
        )
    method = quantization_method(config, folder)
    if low_precision_checkpoint is not None:
        if method:
            raise CheckpointError(f"{folder} is quantized itself. With a state dict, name the model that it came from.")
        method = state_dict_method(Path(low_precision_checkpoint), config, tensor_map.base_prefix)
    if method and not (allow_quantized or method.is_release_format):
        raise CheckpointError(
            f"{model} is already quantized, by {method.name}, and rounding it again would add to its error. "
            "Import it as it is with ns-convert, or name the unquantized checkpoint."
        )
    if method and adapter:
        raise CheckpointError(
            f"An adapter cannot be merged into {method.name} weights without rounding them again. "
            "Merge it into the unquantized checkpoint, then use ns-quantize."
        )
    stored = as_own_model(tensor_map, unpacked_weights(folder, config, method))
    tensor_map = usable_map(
        tensor_map, as_family(config, like), [folder, *([adapter.folder] if adapter else [])], stored
    )
    add_adapter_folders(tensor_map, folder)
    merged = merge_adapter(adapter, tensor_map, stored) if adapter else stored
    tensors = bind(tensor_map, merged, partial(explain_missing, folder, config))
    mtp = bind_mtp(tensor_map, merged)
    tensors |= mtp.tensors
    metadata = {**tensor_map.metadata, **mtp.metadata, "general.name": Path(model).resolve().name}
    metadata[ir.GRAPH_KEY] = ir.to_json(families.build_graph(ModelSource(metadata, tensors)))
    rows = tensors["token_embd.weight"].shape[0]
    with side_files(folder, config, adapter.folder if adapter else None) as beside:
        metadata.update(tokenizer_metadata(beside, rows))
        metadata.update(media_metadata(tensor_map, beside))
        if retrieval:
            metadata.update(retrieval.keys(beside, metadata))
        if tensor_map.speech:
            metadata.update(tensor_map.speech(beside, metadata))
    source = ModelSource(metadata, tensors)
    return keep_codes(source, method.name) if method and (allow_quantized or method.name == "mxfp4") else source


def _check_adapter_beside(model: PathLike, folder: Path, config: Config, given: Adapter | None) -> None:
    """Refuse an adapter in the model's folder. transformers would apply it, but the weights may contain it already."""
    if holds_adapter(folder) and not (given and given.folder.samefile(folder)):
        weight_files(folder, config)  # A folder with no other weights has an error of its own.
        alone = (
            "move the adapter_* files away"
            if Path(model).is_dir()
            else f'convert the folder from `hf download {model} --exclude "adapter_*" --local-dir FOLDER`'
        )
        word = quoted(model)
        raise CheckpointError(
            f"{model} holds both a model's weights and an adapter ({ADAPTER_CONFIG}), which they may contain already. "
            f"To merge it into them: ns-convert {word} --lora {word}. To take the weights as they are, {alone}."
        )
