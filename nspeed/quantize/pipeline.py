"""Takes a model through the choice of formats, calibration and rounding into a new file.

A method only fills in a recipe, which has a `Choice` for each matrix. What the recipe holds then decides what runs.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from nspeed.errors import OptionError
from nspeed.formats.save import file_bytes
from nspeed.formats.source import ModelSource, Progress
from nspeed.formats.weights.weight_format import DEFAULT_ACTIVATIONS, Tiled
from nspeed.quantize.calibration.obstacles import find_obstacle
from nspeed.quantize.calibration.session import FloatModel, TokenizerKeys, calibrating, split_progress
from nspeed.quantize.config import Settings, file_suffix, parse_method, resolve_method
from nspeed.quantize.layerwise import LayerwiseQuantizer, gptq_choices
from nspeed.quantize.mix.allocation import BitAllocator, stored_bytes
from nspeed.quantize.options import QuantizeOptions, checked, of_mode
from nspeed.quantize.policy import choose_formats, file_type
from nspeed.quantize.recipe import Choice, Recipe
from nspeed.quantize.rtn import save_rounded
from nspeed.quantize.scales import formats_in_range
from nspeed.quantize.smoothquant.method import Smoother, smoothing_choices
from nspeed.utils.files import check_room
from nspeed.utils.system import thread_count


@dataclass(frozen=True)
class QuantizeRequest:
    """What the keywords of `quantize_model` ask for, checked before the model is opened."""

    formats: Settings | Recipe
    options: QuantizeOptions
    suffix: str  # For the file's default name.

    @staticmethod
    def of(keywords: Mapping[str, Any], *, is_speech: bool = False) -> "QuantizeRequest":
        given = {name: value for name, value in keywords.items() if value is not None}
        if "recipe" not in given:
            settings, options = parse_method(given, is_speech=is_speech)
            return QuantizeRequest(settings, options, file_suffix(settings, options))
        path = Path(checked("recipe", given["recipe"]))
        others = of_mode(given, None, "smoothquant", "search").keys() - {"recipe", "save_recipe", "act_scales"}
        if Settings(**of_mode(given, "format")).named or others:
            raise OptionError("A recipe sets every matrix's format and method. Leave those options out, or edit it.")
        recipe = Recipe.read(path).with_calibration(of_mode(given, "text", "gptq", "smoothquant"), given["recipe"])
        return QuantizeRequest(recipe, recipe.options, path.stem)


def quantize(
    source: ModelSource,
    path: str | os.PathLike[str],
    settings: Settings | Recipe,
    *,
    options: QuantizeOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    act_scales: Mapping[str, NDArray[Any]] | None = None,
    tokenizer: TokenizerKeys = dict,
) -> Recipe:
    """Returns what was chosen for each matrix. A recipe has its own options.

    `act_scales` is what the file of that option holds.
    """
    # Temporary data goes beside the file, on the disk that a link leads to.
    path = Path(os.path.realpath(path) if os.path.islink(path) else path)  # noqa: PTH114 (Path's check can raise)
    model, threads, mix = FloatModel(source), thread_count(threads), None
    tokenizer = cache(tokenizer)
    if isinstance(settings, Recipe):
        recipe, options = settings, settings.options
        recipe.check(model)
    else:
        options, formats = options or QuantizeOptions(), choose_formats(model.roles, model.tensors, settings)
        needs_text = options.method == "auto" and resolve_method(settings, options) != "rtn"
        obstacle = find_obstacle(model, tokenizer) if needs_text else None
        options = options.with_method(resolve_method(settings, options, obstacle))
        choices = {name: Choice(form) for name, form in formats.items()}
        # Static activation scales are measured as SmoothQuant's are, but with no alpha.
        if options.method == "smoothquant" or any(choice.is_static for choice in choices.values()):
            choices = smoothing_choices(model, formats, options)
        elif options.method == "gptq":
            choices = gptq_choices(model, formats)
        elif options.method in ("auto", "best"):
            mix = BitAllocator(model, formats, settings, options)
            choices = mix.choices
        recipe = Recipe(choices, options, file_type(settings, formats), settings.widens_scales)

    def save(recipe: Recipe, source: ModelSource, progress: Progress | None) -> Recipe:
        kind, widen = None if recipe.is_smoothed else recipe.file_type, recipe.widens_scales
        return recipe.with_formats(
            save_rounded(path, source, recipe.formats, widen=widen, file_type=kind, threads=threads, progress=progress)
        )

    if not recipe.is_calibrated:
        return save(recipe, source, progress)
    _check_disk(model, path, recipe, mix)
    if not mix:
        # A refusal then comes before the long work, and SmoothQuant's search tries scales that hold the weights.
        formats = formats_in_range(source.tensors, recipe.formats, widen=recipe.widens_scales, threads=threads)
        recipe = recipe.with_formats(formats)
    start_session = partial(calibrating, model, options, tokenizer, path.parent, threads)
    if recipe.is_smoothed:
        smoother = Smoother(model, recipe.choices, widen=recipe.widens_scales)
        saving = smoother.calibrate(options, act_scales, start_session, progress)
        return save(replace(recipe, choices=smoother.choices), smoother.smoothed(), saving)
    writing, probing, rounding, saving = split_progress(
        progress, 0 if options.calib else 20, 10 if mix and mix.probes else 0, 20, 1
    )
    with start_session(writing) as session, session.store() as store:
        if mix:
            recipe = replace(recipe, choices=mix.choose(session, probing))
        LayerwiseQuantizer(session, store, recipe.choices, widen=recipe.widens_scales).run(rounding)
        return save(recipe, ModelSource(source.metadata, {**source.tensors, **store.rounded}), saving)


def _check_disk(model: FloatModel, path: Path, recipe: Recipe, mix: BitAllocator | None) -> None:
    """A calibrated run writes its file only after most of the work, so it asks for the room first."""
    growth, probes = (mix.growth, mix.probe_bytes) if mix else (0, 0)
    # Static scales have no ranges yet, and take next to no room.
    tiled = {
        name: replace(form, activations=DEFAULT_ACTIVATIONS)
        for name, form in recipe.formats.items()
        if isinstance(form, Tiled)
    }
    size = file_bytes(model.source, recipe.formats | tiled) + growth
    temporary = 0
    if not recipe.is_smoothed:  # The rounded matrices wait in a file until the last one is done.
        names = (name for group in model.input_groups(tiled) for name in group.names)
        temporary = growth + sum(stored_bytes(tiled[name], model.tensors[name].shape) for name in names)
    has_text = recipe.options.calib or recipe.options.act_scales
    writer = 0 if has_text else file_bytes(model.source, model.writer_formats)
    # The copy that writes the text, and then the probes, are gone before rounding starts.
    check_room(path, size, max(temporary, writer - size, probes - size))
