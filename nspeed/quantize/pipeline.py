"""Takes a model through the choice of formats, calibration and rounding into a new file.

A method only fills in a recipe, which has a `Choice` for each matrix. What the recipe holds then decides what runs.
"""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from nspeed.errors import OptionError
from nspeed.formats.quality import QUALITY_BYTES
from nspeed.formats.save import file_bytes
from nspeed.formats.source import ModelSource, Progress
from nspeed.formats.weights.weight_format import DEFAULT_ACTIVATIONS, Format, Plain, Tiled
from nspeed.quantize.calibration import journal
from nspeed.quantize.calibration.obstacles import find_obstacle
from nspeed.quantize.calibration.session import FloatModel, Session, TokenizerKeys, calibrating
from nspeed.quantize.calibration.store import Store
from nspeed.quantize.config import Settings, file_suffix, parse_method, resolve_method
from nspeed.quantize.kept_codes import with_kept_codes
from nspeed.quantize.layerwise import LayerwiseQuantizer, gptq_choices
from nspeed.quantize.mix.allocation import BitAllocator, stored_bytes
from nspeed.quantize.ngrams import learned_metadata
from nspeed.quantize.options import QuantizeOptions, checked, of_mode
from nspeed.quantize.policy import choose_formats, file_type
from nspeed.quantize.recipe import Choice, Recipe
from nspeed.quantize.rotation import rotated, rotating_choices
from nspeed.quantize.rtn import save_rounded
from nspeed.quantize.run import Run
from nspeed.quantize.scales import formats_in_range
from nspeed.quantize.smoothquant.method import Smoother, smoothing_choices
from nspeed.quantize.weight_types import TABLES
from nspeed.utils.files import check_room
from nspeed.utils.system import thread_count

_log = logging.getLogger("nspeed")


@dataclass(frozen=True)
class QuantizeRequest:
    """What the keywords of `quantize_model` ask for, checked before the model is opened."""

    formats: Settings | Recipe
    options: QuantizeOptions
    suffix: str  # For the file's default name.

    @staticmethod
    def of(keywords: Mapping[str, Any], *, is_speech: bool = False, is_pooled: bool = False) -> "QuantizeRequest":
        given = {name: value for name, value in keywords.items() if value is not None}
        if "recipe" not in given:
            settings, options = parse_method(given, is_speech=is_speech, is_pooled=is_pooled)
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
    source = with_kept_codes(source, settings, options.target_size if options else None)
    model, threads, mix = FloatModel(source, tokenizer), thread_count(threads), None
    # Before any size is worked out, so that each counts it.
    model.source = source = ModelSource({**source.metadata, **learned_metadata(model)}, source.tensors)
    if isinstance(settings, Recipe):
        recipe, options = settings, settings.options
        recipe.check(model)
    else:
        recipe, mix = _first_recipe(model, settings, options or QuantizeOptions())
        options = recipe.options

    if not recipe.is_calibrated:
        return _save(path, recipe, threads, source, progress)
    if model.graph.pooled and recipe.only_rotates:
        source = rotated(source, recipe.choices, widen=recipe.widens_scales, threads=threads)
        return _save(path, recipe, threads, source, progress)
    start_session = partial(calibrating, model, options, path.parent, threads, progress)
    if not recipe.is_smoothed:
        _check_disk(model, path, recipe, mix)
        with start_session() as session:
            return _round_layerwise(session, path, recipe, mix, settings)
    smoother = Smoother(model, recipe.choices, widen=recipe.widens_scales)
    if act_scales is not None:
        smoother.supply(act_scales, str(options.act_scales))
    if smoother.needs_text(options):
        _check_disk(model, path, recipe, None)
        with start_session() as session:
            return _smooth(session, path, recipe, smoother)
    smoother.use_formats(formats_in_range(source.tensors, recipe.formats, widen=recipe.widens_scales, threads=threads))
    return _save(path, replace(recipe, choices=smoother.choices), threads, smoother.smoothed(), progress)


def _first_recipe(
    model: FloatModel, settings: Settings, options: QuantizeOptions
) -> tuple[Recipe, BitAllocator | None]:
    """What the method chooses before it reads any text, and what will choose the bits of a mix."""
    formats, obstacle, mix = choose_formats(model.graph, model.roles, model.tensors, settings), None, None
    if options.method == "auto" and resolve_method(settings, options) != "rtn":
        has_codes = any(isinstance(form, Tiled) for form in formats.values())
        obstacle = find_obstacle(model) if has_codes else "every matrix is stored as floats"
    method = resolve_method(settings, options, obstacle)
    if method in ("auto", "best"):
        mix = BitAllocator(model, formats, settings, options)
        if method == "auto" and not (mix.growth or options.target_size):
            _log.info("This size leaves no room for input transforms, so the formats stay as they are named.")
            method, mix = "gptq", None
    unused = [name for name in ("group_size", "alg") if name in settings.named]
    if options.target_size and unused and settings.named.get("weight_dtype") not in TABLES:
        _log.warning("With target_size, %s applies only to matrices that cannot be rotated.", " or ".join(unused))
    if model.graph.pooled and any(map(_is_coarse, formats.values())):
        _log.warning(
            "An embedder or a reranker gains no speed from so few bits, and its results drift. "
            "Unless the size matters most, use int7."
        )
    rotates = model.graph.pooled and options.method == "auto" and not settings.keeps_formats
    options = options if rotates else options.with_method(method)
    choices = mix.choices if mix else {name: Choice(form) for name, form in formats.items()}
    # Static activation scales are measured as SmoothQuant's are, but with no alpha.
    if method == "smoothquant" or any(choice.is_static for choice in choices.values()):
        choices = smoothing_choices(model, formats, options)
    elif method == "gptq":
        choices = gptq_choices(model, formats)
    elif rotates:
        choices = rotating_choices(model, formats)
    return Recipe(choices, options, file_type(settings, formats), settings.widens_scales), mix


def _is_coarse(form: Format) -> bool:
    """Whether it is too coarse for an embedder. At 4 bits, a MiniLM's vector may keep a cosine of only 0.9."""
    return not isinstance(form, Plain) and form.bits < 6


def _round_layerwise(
    session: Session, path: Path, recipe: Recipe, mix: BitAllocator | None, settings: Settings | Recipe
) -> Recipe:
    run = Run(session, recipe.choices, mix.expected_work(session) if mix else 0, checks_range=not mix)
    if not mix:
        recipe = recipe.with_formats(run.formats_in_range(widen=recipe.widens_scales))
    with run.resumable(path, (settings if mix else None, recipe.widens_scales)) as store:
        if mix:
            recipe = replace(recipe, choices=run.search(partial(mix.choose, session)))
        LayerwiseQuantizer(session, store, recipe.choices, widen=recipe.widens_scales).run(
            partial(run.remaining, store)
        )
        return run.finish(store, recipe.formats, partial(_save, path, recipe, session.threads))


def _smooth(session: Session, path: Path, recipe: Recipe, smoother: Smoother) -> Recipe:
    run = Run(session, recipe.choices, search := smoother.expected_work(session), is_smoothed=True)
    smoother.use_formats(run.formats_in_range(widen=recipe.widens_scales))
    with session.meter.phase(search):
        smoother.calibrate(session)
    recipe = replace(recipe, choices=smoother.choices)
    with Store(smoother.smoothed().tensors, session.folder) as store:
        return run.finish(store, recipe.formats, partial(_save, path, recipe, session.threads))


def _save(path: Path, recipe: Recipe, threads: int, source: ModelSource, progress: Progress | None) -> Recipe:
    kind, widen = None if recipe.is_smoothed else recipe.file_type, recipe.widens_scales
    return recipe.with_formats(
        save_rounded(path, source, recipe.formats, widen=widen, file_type=kind, threads=threads, progress=progress)
    )


def _check_disk(model: FloatModel, path: Path, recipe: Recipe, mix: BitAllocator | None) -> None:
    """A calibrated run writes its file only after most of the work, so it asks for the room first."""
    growth, probes = (mix.growth, mix.probe_bytes) if mix else (0, 0)
    # Static scales have no ranges yet, and take next to no room.
    tiled = {
        name: replace(form, activations=DEFAULT_ACTIVATIONS)
        for name, form in recipe.formats.items()
        if isinstance(form, Tiled)
    }
    size = file_bytes(model.source, recipe.formats | tiled) + growth + QUALITY_BYTES
    # The rounded matrices wait in a file until the last one is done. The probes are gone before rounding starts.
    names = (name for group in model.input_groups(tiled) for name in group.names)
    waiting = growth + sum(stored_bytes(tiled[name], model.tensors[name].shape) for name in names)
    kept = 0
    if not recipe.is_smoothed:
        widths = (model.tensors[name].shape[-1] for name, choice in recipe.choices.items() if choice.has_transform)
        waiting, kept = waiting + journal.lines_bytes(widths, len(tiled)), journal.kept_bytes(path)
    check_room(path, size, max(0, max(waiting, probes - size) - kept))
