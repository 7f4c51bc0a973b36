"""One run of the quantizer: formats and a method, or a recipe in their place."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nspeed.errors import OptionError
from nspeed.paths import PathLike
from nspeed.quantize.method import FEEDBACK_OPTIONS, Method, parse_method
from nspeed.quantize.recipe import Recipe
from nspeed.quantize.settings import Settings
from nspeed.quantize.smooth.options import SMOOTHING_OPTIONS


@dataclass(frozen=True)
class Job:
    formats: Settings | Recipe
    method: Method
    suffix: str  # For the file's name.

    @staticmethod
    def of(
        settings: Settings, method: str | None, target_size: object, recipe: PathLike | None, **options: Any
    ) -> "Job":
        """`options` are those of calibration. One that is None is not given."""
        given = {name: value for name, value in options.items() if value is not None}
        if recipe is None:
            parsed = parse_method(settings, method, target_size, **given)
            return Job(settings, parsed, _suffix(settings, parsed))
        if not isinstance(recipe, str | os.PathLike):
            raise OptionError(f"recipe must be a file, not {recipe!r:.60}.")
        alphas = given.keys() & set(SMOOTHING_OPTIONS) - {"act_scales"}
        if settings.is_given or method is not None or target_size is not None or alphas:
            raise OptionError("A recipe sets every matrix's format and method. Leave those options out, or edit it.")
        read = Recipe.read(Path(recipe))
        if given and not read.is_calibrated:
            raise OptionError(f"{next(iter(given))} applies only to calibration, and {recipe} asks for none.")
        if "act_scales" in given and not read.is_smoothed:
            raise OptionError(f"act_scales applies only to smoothing, and {recipe} asks for none.")
        if (unused := given.keys() & set(FEEDBACK_OPTIONS)) and not any(one.feedback for one in read.choices.values()):
            raise OptionError(f"{min(unused)} applies only to gptq rounding, and {recipe} asks for none.")
        if "calib" in given:  # The recipe's field, config, split and encoding belong to its own data set.
            given = dict.fromkeys(("calib_field", "calib_config", "calib_split", "encoding")) | given
        read = replace(read, method=read.method.with_calibration(**given))
        return Job(read, read.method, Path(recipe).stem)


def _suffix(settings: Settings, method: Method) -> str:
    if method.target_size:
        return f"best-{method.target_size / 1e6:g}MB"
    return settings.suffix if method.name == "rtn" else f"{settings.suffix}-{method.name}"
