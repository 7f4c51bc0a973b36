"""Takes a model through the choice of formats, calibration and rounding into a new file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from nspeed.errors import OptionError
from nspeed.formats.save import matrix_roles
from nspeed.formats.source import ModelSource, Progress
from nspeed.formats.weights.weight_format import Format, Tiled
from nspeed.ir import Role
from nspeed.paths import PathLike
from nspeed.quantize.best.method import Best
from nspeed.quantize.calibration.disk import check_disk
from nspeed.quantize.calibration.input_groups import find_sites
from nspeed.quantize.calibration.session import Phases, TokenizerKeys, calibrating, route_of
from nspeed.quantize.config import FEEDBACK_OPTIONS, Method, Settings, parse_method
from nspeed.quantize.layerwise import Rounder
from nspeed.quantize.policy import choose_formats, file_type
from nspeed.quantize.recipe import Choice, Recipe
from nspeed.quantize.rtn import formats_in_range, save_rounded
from nspeed.quantize.smoothquant.method import smooth, smoothing_choices
from nspeed.quantize.smoothquant.options import SMOOTHING_OPTIONS
from nspeed.utils.system import thread_count


def quantize(
    source: ModelSource,
    path: str | os.PathLike[str],
    settings: Settings | Recipe,
    *,
    method: Method | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    act_scales: Mapping[str, NDArray[Any]] | None = None,
    tokenizer: TokenizerKeys = dict,
) -> Recipe:
    """Returns what was chosen for each matrix. A recipe has its own method.

    `act_scales` is what the file that the method names holds.
    """
    # Temporary data goes beside the file, on the disk that a link leads to.
    path = Path(os.path.realpath(path) if os.path.islink(path) else path)  # noqa: PTH114 (Path's check can raise)
    threads, best = thread_count(threads), None
    if isinstance(settings, Recipe):
        recipe = settings
        recipe.check(source)
    else:
        method, formats = method or Method(), choose_formats(source, settings)
        best = Best(source, formats, settings, method) if method.name == "best" else None
        choices = best.choices if best else _choices(source, formats, method)
        recipe = Recipe(choices, method, file_type(settings, formats), settings.widens_scales)
    if recipe.is_calibrated:
        check_disk(source, path, recipe, *((best.growth, best.probe_bytes) if best else ()))
    if recipe.is_calibrated and not best:
        # A refusal then comes before the long work, and SmoothQuant's search tries scales that hold the weights.
        formats = formats_in_range(source.tensors, recipe.formats, widen=recipe.widens_scales, threads=threads)
        recipe = recipe.with_formats(formats)
    if recipe.is_smoothed:
        return smooth(source, tokenizer, path, recipe, act_scales, threads, progress)
    if recipe.is_calibrated:
        return _calibrate(source, tokenizer, path, recipe, best, threads, progress)
    return _save(source, path, recipe, threads, progress)


def _choices(source: ModelSource, formats: Mapping[str, Format], method: Method) -> dict[str, Choice]:
    if method.name == "smoothquant" or any(Choice(form).is_static for form in formats.values()):
        return smoothing_choices(source, formats, method)
    fed: set[str] = set()
    if method.name == "gptq":
        roles = matrix_roles(source)
        # An 8-bit head has nothing to gain, and is the largest matrix.
        names = [
            name
            for name, form in formats.items()
            if isinstance(form, Tiled) and (roles[name] is Role.LINEAR or form.bits < 8)
        ]
        fed = {name for site in find_sites(route_of(source), names) if site.kind != "embed" for name in site.names}
    return {name: Choice(form, name in fed) for name, form in formats.items()}


def _calibrate(
    source: ModelSource,
    tokenizer: TokenizerKeys,
    path: Path,
    recipe: Recipe,
    best: Best | None,
    threads: int,
    progress: Progress | None,
) -> Recipe:
    method = recipe.method
    phases = Phases(progress, writing=0 if method.text.calib else 20, probing=10 if best else 0, rounding=20, saving=1)
    with (
        calibrating(source, tokenizer, method.text, path.parent, threads, phases("writing")) as session,
        session.store() as store,
    ):
        if best:
            recipe = replace(recipe, choices=best.choose(session, phases("probing")))
        Rounder(session, store, recipe.choices, method, widen=recipe.widens_scales).run(phases("rounding"))
        return _save(
            ModelSource(source.metadata, {**source.tensors, **store.rounded}), path, recipe, threads, phases("saving")
        )


def _save(source: ModelSource, path: Path, recipe: Recipe, threads: int, progress: Progress | None) -> Recipe:
    written = save_rounded(
        path,
        source,
        recipe.formats,
        widen=recipe.widens_scales,
        file_type=recipe.file_type,
        threads=threads,
        progress=progress,
    )
    return recipe.with_formats(written)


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
