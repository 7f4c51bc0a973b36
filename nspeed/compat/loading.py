"""Makes and loads model files for neural-speed's classes, which take only token ids."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nspeed.cache import cached_file
from nspeed.errors import CheckpointError, InputError
from nspeed.model import Model, convert_model, load, quantize_model
from nspeed.paths import PathLike, model_name
from nspeed.quantize import Settings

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
    from nspeed.convert.config import read_config
    from nspeed.convert.hub import checkpoint_folder
    from nspeed.convert.quantized.methods import quantization_method

    def build(path: Path) -> None:
        folder = checkpoint_folder(checkpoint)
        if quantization_method(read_config(folder), folder) is None:
            raise CheckpointError(f"{checkpoint} is not quantized. Leave use_gptq, use_awq and use_autoround out.")
        convert_model(checkpoint, path, compute_dtype=compute_dtype)

    log.info("The weights' type, groups and scales are those of %s.", checkpoint)
    return _cached(checkpoint, "imported", f"imported for {compute_dtype}", build)


def quantized_file(checkpoint: PathLike, options: Mapping[str, Any]) -> Path:
    def build(path: Path) -> None:
        quantize_model(checkpoint, path, **options)

    settings = Settings(**options)
    return _cached(checkpoint, settings.suffix, repr(settings), build)


def _cached(checkpoint: PathLike, suffix: str, settings: str, build: Callable[[Path], None]) -> Path:
    from nspeed.convert.hub import checkpoint_identity

    origin = Path(checkpoint).resolve() if Path(checkpoint).is_dir() else checkpoint
    key = [str(origin), None, settings]
    return cached_file(f"{model_name(origin)}-{suffix}", key, checkpoint_identity(checkpoint), build)
