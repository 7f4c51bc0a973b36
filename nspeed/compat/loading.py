"""Loads a model for neural-speed's classes, which take only token ids."""

from typing import Any

from nspeed.errors import InputError
from nspeed.model import Model, load
from nspeed.paths import PathLike


def load_for_text(path: PathLike, **options: Any) -> Model:
    model = load(path, **options)
    if model.speech:
        model.close()
        raise InputError(
            f"{path} transcribes speech, and nspeed.compat takes only text. Use nspeed.load(...).transcribe."
        )
    return model
