"""Takes a model through SmoothQuant, or only through the measuring of static activation scales, into a new file."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from nspeed.formats.save import matrix_roles
from nspeed.formats.source import ModelSource, Progress
from nspeed.formats.weight_format import DEFAULT_ACTIVATIONS, Format, Tiled
from nspeed.ir import Role
from nspeed.quantize.activations import takes_modes
from nspeed.quantize.calibration.session import Phases, TokenizerKeys, calibrating, route_of
from nspeed.quantize.calibration.sites import find_sites
from nspeed.quantize.calibration.text import CalibrationText
from nspeed.quantize.choice import Choice
from nspeed.quantize.method import Method
from nspeed.quantize.nearest import save_rounded
from nspeed.quantize.recipe import Recipe
from nspeed.quantize.smooth.smoother import Smoother, folder_of

_log = logging.getLogger("nspeed")


def smoothing_choices(source: ModelSource, formats: Mapping[str, Format], method: Method) -> dict[str, Choice]:
    """The head is left alone, and so is a tower that text does not pass through."""
    roles, folder = matrix_roles(source), folder_of(source)
    choices: dict[str, Choice] = {}
    names = [name for name, form in formats.items() if roles[name] is Role.LINEAR and takes_modes(form)]
    for site in find_sites(route_of(source), names):
        is_smoothed = method.name == "smoothquant" and (not method.smoothing.folding or folder.fold(site))
        choices |= {
            name: Choice(formats[name], alpha=method.smoothing.alpha if is_smoothed else None) for name in site.names
        }
    if unreached := [name for name in names if name not in choices]:
        _log.info(
            "Text does not reach %d matrices, such as %s, so they are not calibrated.", len(unreached), unreached[0]
        )
    return {name: choices.get(name) or Choice(_dynamic(form)) for name, form in formats.items()}


def _dynamic(form: Format) -> Format:
    return replace(form, activations=DEFAULT_ACTIVATIONS) if isinstance(form, Tiled) and form.is_static else form


def smooth(
    source: ModelSource,
    tokenizer: TokenizerKeys,
    path: Path,
    recipe: Recipe,
    act_scales: Mapping[str, NDArray[Any]] | None,
    threads: int,
    progress: Progress | None,
) -> Recipe:
    """Returns the recipe with the alphas that were found."""
    text, options = recipe.method.text, recipe.method.smoothing
    smoother = Smoother(source, recipe.choices, widen=recipe.widens_scales)
    if act_scales is not None:
        smoother.supply(act_scales, str(options.act_scales))
    runs = bool(smoother.unmeasured or options.search)
    phases = Phases(
        progress,
        writing=20 * (runs and not text.calib),
        measuring=10 * bool(smoother.unmeasured),
        searching=10 * bool(options.search),
        saving=1,
    )
    if runs:
        with calibrating(source, tokenizer, text, path.parent, threads, phases("writing")) as session:
            smoother.measure(session, phases("measuring"))
            if options.search:
                smoother.search(session, options.search, phases("searching"))
    elif text != CalibrationText():
        _log.warning("%s covers every layer, so no calibration text is read.", options.act_scales)
    written = save_rounded(
        path,
        smoother.smoothed(),
        recipe.formats,
        widen=recipe.widens_scales,
        threads=threads,
        progress=phases("saving"),
    )
    return replace(recipe, choices=smoother.choices).with_formats(written)
