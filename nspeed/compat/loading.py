"""Makes and loads model files for neural-speed's classes, which take only token ids."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nspeed.api.convert import convert_model
from nspeed.api.load import load
from nspeed.api.quantize import quantize_model
from nspeed.errors import CheckpointError, InputError
from nspeed.paths import PathLike
from nspeed.quantize.config import Settings
from nspeed.runtime.model import Model

log = logging.getLogger("nspeed")


def load_for_text(path: PathLike, **options: Any) -> Model:
    model = load(path, **options)
    if model.speech:
        model.close()
        raise InputError(
            f"{path} transcribes speech, and nspeed.compat takes only text. Use nspeed.load(...).transcribe."
        )
    return model


def limit_context(model: Model, longest: int, context: int, is_given: bool) -> None:
    """The cache grows on demand, so the context is only a limit, and changing it needs no new load."""
    if context > longest and is_given:
        log.warning("ctx_size is %d, and this model's context holds %d tokens.", context, longest)
    model.engine.context_length = min(context, longest)


def imported_file(checkpoint: PathLike, compute_dtype: str) -> Path:
    from nspeed.convert.cached import cached_conversion
    from nspeed.convert.config import read_config
    from nspeed.convert.hub import checkpoint_folder
    from nspeed.convert.quantized.methods import quantization_method

    def build(path: Path, revision: str | None) -> None:
        folder = checkpoint_folder(checkpoint, revision=revision)
        if quantization_method(read_config(folder), folder) is None:
            raise CheckpointError(f"{checkpoint} is not quantized. Leave use_gptq, use_awq and use_autoround out.")
        convert_model(checkpoint, path, compute_dtype=compute_dtype, revision=revision)

    log.info("The weights' type, groups and scales are those of %s.", checkpoint)
    return cached_conversion(checkpoint, "imported", f"imported for {compute_dtype}", build)


def quantized_file(checkpoint: PathLike, options: Mapping[str, Any]) -> Path:
    from nspeed.convert.cached import cached_conversion

    def build(path: Path, revision: str | None) -> None:
        quantize_model(checkpoint, path, revision=revision, method="rtn", **options)

    settings = Settings(**options)
    return cached_conversion(checkpoint, settings.suffix, repr(settings), build)
