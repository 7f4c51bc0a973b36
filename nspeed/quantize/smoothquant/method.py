"""Takes a model through SmoothQuant, or only through the measuring of static activation scales, into a new file."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed import ir
from nspeed.formats.gguf.metadata import get_str
from nspeed.formats.save import matrix_roles
from nspeed.formats.source import Floats, ModelSource, Progress, Tensor
from nspeed.formats.weights.codes import Codes
from nspeed.formats.weights.quantized import QuantizedTensor
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import DEFAULT_ACTIVATIONS, Format, InputRange, Tiled
from nspeed.ir import Role
from nspeed.quantize.calibration.input_groups import InputGroup, find_sites, site_inputs
from nspeed.quantize.calibration.session import Phases, Session, TokenizerKeys, calibrating, route_of
from nspeed.quantize.calibration.text import CalibrationText
from nspeed.quantize.config import Method
from nspeed.quantize.recipe import Choice, Recipe
from nspeed.quantize.rounding import round_to_nearest
from nspeed.quantize.rtn import format_in_range, save_rounded
from nspeed.quantize.scheme import takes_modes
from nspeed.quantize.smoothquant.alpha import AlphaSearch, SmoothingGroup, trial_windows
from nspeed.quantize.smoothquant.folding import ScaleFuser, with_divided_columns, with_scaled_rows
from nspeed.quantize.smoothquant.given_scales import site_peaks
from nspeed.quantize.smoothquant.options import Search

_log = logging.getLogger("nspeed")


def folder_of(source: ModelSource) -> ScaleFuser:
    return ScaleFuser(ir.from_json(get_str(source.metadata, ir.GRAPH_KEY)), route_of(source), source.tensors)


def _extremes(parts: Sequence[Floats]) -> Floats:
    return np.stack([np.min([x.min(axis=0) for x in parts], axis=0), np.max([x.max(axis=0) for x in parts], axis=0)])


class Smoother:
    """Serves the matrices that have an alpha or static activation scales. `choices` ends up with the alphas found."""

    def __init__(self, source: ModelSource, choices: Mapping[str, Choice], *, widen: bool = True) -> None:
        self._source, self.choices, self._widen = source, dict(choices), widen
        self._formats = {
            name: choice.format
            for name, choice in choices.items()
            if isinstance(choice.format, Tiled) and (choice.alpha is not None or choice.is_static)
        }
        self.sites = find_sites(route_of(source), self._formats)
        self.extremes: dict[InputGroup, Floats] = {}
        # Without the tokens that a search runs on. On its own tokens no input is ever cut off, so the highest alpha,
        # which leaves no channel any room, would look far better than it is.
        self._other_extremes: dict[InputGroup, Floats] = {}

    def supply(self, arrays: Mapping[str, NDArray[Any]], origin: str) -> None:
        for site, peaks in site_peaks(arrays, origin, self.sites, self._source.tensors).items():
            self.extremes[site] = np.stack([-peaks, peaks])
        if missing := self.unmeasured:
            _log.info("%s lacks %d inputs, such as that of %s.", origin, len(missing), missing[0].names[0])

    @property
    def unmeasured(self) -> list[InputGroup]:
        return [site for site in self.sites if site not in self.extremes]

    def measure(self, session: Session, progress: Progress) -> None:
        sites = self.unmeasured
        tried = sum(map(len, trial_windows(session.windows))) / sum(map(len, session.windows))
        with session.store() as floats:
            walk = session.walk(floats)
            for number, site in enumerate(sites):
                parts = site_inputs(site, walk, self._source.tensors)
                # A single window keeps its first half, which has the outliers of a sequence's start.
                others = [x[int(len(x) * tried) :] if tried < 1 else x[: (len(x) + 1) // 2] for x in parts]
                self.extremes[site], self._other_extremes[site] = _extremes(parts), _extremes(others)
                progress(number + 1, len(sites))

    def search(self, session: Session, search: Search, progress: Progress) -> None:
        _log.info("Trying %d values of alpha for each layer.", len(search.candidates))
        layers = [layer for layer, alpha in self._layers(self.extremes | self._other_extremes) if alpha is not None]
        with session.store() as floats:
            alphas = AlphaSearch(session, floats, self._formats, search).run(layers, progress)
        for layer, alpha in zip(layers, alphas, strict=True):
            self.choices |= {name: replace(self.choices[name], alpha=alpha) for name in layer.site.names}

    def smoothed(self) -> ModelSource:
        tensors, folder = dict(self._source.tensors), folder_of(self._source)
        inputs: dict[str, tuple[InputTransform | None, InputRange]] = {}
        for layer, alpha in self._layers(self.extremes):
            scales, fold = layer.scales(alpha), None if alpha is None else folder.fold(layer.site)
            transform = None if fold or alpha is None else InputTransform(scales=scales)
            inputs |= dict.fromkeys(layer.site.names, (transform, layer.input_range(scales)))
            for name in (*layer.site.names, *(fold.routers if fold else ())):
                tensors[name] = with_divided_columns(tensors[name], scales)
            if fold:
                tensors |= {name: with_scaled_rows(tensors[name], fold.first_row, scales) for name in fold.makers}
        # Only now, since a later layer may have scaled the rows of an earlier one.
        tensors |= {name: self._rounded(name, tensors[name], *given) for name, given in inputs.items()}
        return ModelSource(self._source.metadata, tensors)

    def _layers(self, extremes: Mapping[InputGroup, Floats]) -> list[tuple[SmoothingGroup, float | None]]:
        """A recipe may give several alphas to the matrices of one site."""
        names: dict[tuple[InputGroup, float | None], list[str]] = defaultdict(list)
        for site in self.sites:
            for name in site.names:
                names[site, self.choices[name].alpha].append(name)
        return [
            (SmoothingGroup(replace(site, names=tuple(some)), self._source.tensors, extremes[site]), alpha)
            for (site, alpha), some in names.items()
        ]

    def _rounded(self, name: str, stored: Tensor, transform: InputTransform | None, covered: InputRange) -> Tensor:
        form = format_in_range(name, stored, self._formats[name], widen=self._widen)

        def codes(start: int, stop: int) -> Codes:
            with np.errstate(over="ignore"):
                return round_to_nearest(form, stored.matrix().rows(start, stop))

        return QuantizedTensor.of(stored.shape, form, codes, transform, input_range=covered)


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
