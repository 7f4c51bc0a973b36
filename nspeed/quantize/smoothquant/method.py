"""Makes a model with SmoothQuant's or static activation scales, from the extremes of each input group.

Those are measured on the calibration text, or come from an `act_scales` file under a checkpoint's names.
"""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import InputError
from nspeed.formats.save import QuantizedTensor
from nspeed.formats.source import Floats, ModelSource, Tensor
from nspeed.formats.weights.codes import Codes
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import DEFAULT_ACTIVATIONS, Format, InputRange, Tiled
from nspeed.ir import Role
from nspeed.quantize.calibration import work
from nspeed.quantize.calibration.input_groups import InputGroup, group_inputs
from nspeed.quantize.calibration.session import FloatModel, Session
from nspeed.quantize.calibration.store import Store
from nspeed.quantize.options import QuantizeOptions, of_mode
from nspeed.quantize.policy import takes_activation_modes
from nspeed.quantize.recipe import Choice
from nspeed.quantize.rtn import round_to_nearest
from nspeed.quantize.scales import format_in_range
from nspeed.quantize.smoothquant.alpha import AlphaSearch, SmoothingGroup, candidate_alphas, trial_windows
from nspeed.quantize.smoothquant.folding import ScaleFuser, with_divided_columns, with_scaled_rows

_NUMBER = "{bid}"
_NUMBERED = re.compile(r"(.*?\.|)(\d{1,6})\.(.+)")
# The gguf package lacks these names of OPT's, since llama.cpp does not run it.
_OTHER_NAMES = {"self_attn.out_proj": "attn_output", "fc1": "ffn_up", "fc2": "ffn_down"}

_log = logging.getLogger("nspeed")


def _extremes_of(parts: Sequence[Floats]) -> Floats:
    return np.stack([np.min([x.min(axis=0) for x in parts], axis=0), np.max([x.max(axis=0) for x in parts], axis=0)])


class Smoother:
    """Quantizes the matrices that have an alpha or static activation scales. A search updates `choices`."""

    def __init__(self, model: FloatModel, choices: Mapping[str, Choice], *, widen: bool = True) -> None:
        self._model, self.choices, self._widen = model, dict(choices), widen
        self._formats = {
            name: choice.format
            for name, choice in choices.items()
            if isinstance(choice.format, Tiled) and (choice.alpha is not None or choice.is_static)
        }
        self._groups = model.input_groups(self._formats)
        self._extremes: dict[InputGroup, Floats] = {}
        # These leave out the tokens that a search runs on. Otherwise none of its inputs would ever be clipped, and the
        # highest alpha, which leaves no channel any room, would look far better than it is.
        self._held_out_extremes: dict[InputGroup, Floats] = {}

    def needs_text(self, options: QuantizeOptions) -> bool:
        """Only if the supplied scales lack an input, or for a search."""
        if self._unmeasured or options.alpha == "auto":
            return True
        if of_mode(vars(options), "text") != of_mode(vars(QuantizeOptions()), "text"):
            _log.warning("%s covers every layer, so no calibration text is read.", options.act_scales)
        return False

    def use_formats(self, formats: Mapping[str, Format]) -> None:
        """Takes formats whose scales hold the weights, for the search to try."""
        self.choices = {name: replace(one, format=formats[name]) for name, one in self.choices.items()}
        self._formats = {name: form for name in self._formats if isinstance(form := formats[name], Tiled)}

    def expected_work(self, session: Session) -> float:
        """That of `calibrate`, in the units of calibration/work.py."""
        products = work.products(self._model.calibration_graph.nodes, self._model.tensors)
        weights = sum(math.prod(self._model.tensors[name].shape) for name in self._formats)
        total = session.tokens * products if self._unmeasured else 0.0
        if session.options.alpha == "auto":
            tried = sum(map(len, trial_windows(session.windows))) * products
            each = tried * work.QUANTIZED * (4 if session.options.enable_blockwise_loss else 1) + weights * work.NEAREST
            total += 2 * tried + len(candidate_alphas(session.options)) * each
        return total

    def calibrate(self, session: Session) -> None:
        with session.store() as floats:
            self._measure(session, floats)
            if session.options.alpha == "auto":
                self._search(session, floats)

    def supply(self, arrays: Mapping[str, NDArray[Any]], origin: str) -> None:
        for group, peaks in _read_act_scales(arrays, origin, self._groups, self._model.tensors).items():
            self._extremes[group] = np.stack([-peaks, peaks])
        if missing := self._unmeasured:
            _log.info("%s lacks %d inputs, such as that of %s.", origin, len(missing), missing[0].names[0])

    @property
    def _unmeasured(self) -> list[InputGroup]:
        return [group for group in self._groups if group not in self._extremes]

    def _measure(self, session: Session, floats: Store) -> None:
        groups, runner = self._unmeasured, session.runner(floats)
        tried = sum(map(len, trial_windows(session.windows))) / sum(map(len, session.windows))
        for group in groups:
            parts = group_inputs(group, runner, self._model.tensors, for_ranges=True)
            # A single window keeps its first half, which has the outliers of a sequence's start.
            others = [x[int(len(x) * tried) :] if tried < 1 else x[: (len(x) + 1) // 2] for x in parts]
            self._extremes[group], self._held_out_extremes[group] = _extremes_of(parts), _extremes_of(others)

    def _search(self, session: Session, floats: Store) -> None:
        _log.info("Trying %d values of alpha for each layer.", len(candidate_alphas(session.options)))
        held_out = self._by_alpha(self._extremes | self._held_out_extremes)
        groups = [group for group, alpha in held_out if alpha is not None]
        alphas = AlphaSearch(session, floats, self._formats).run(groups)
        for group, alpha in zip(groups, alphas, strict=True):
            self.choices |= {name: replace(self.choices[name], alpha=alpha) for name in group.inputs.names}

    def smoothed(self) -> ModelSource:
        tensors, fuser = dict(self._model.tensors), ScaleFuser(self._model)
        inputs: dict[str, tuple[InputTransform | None, InputRange]] = {}
        for group, alpha in self._by_alpha(self._extremes):
            scales, fold = group.scales(alpha), None if alpha is None else fuser.fold(group.inputs)
            transform = None if fold or alpha is None else InputTransform(scales=scales)
            inputs |= dict.fromkeys(group.inputs.names, (transform, group.input_range(scales)))
            for name in (*group.inputs.names, *(fold.routers if fold else ())):
                tensors[name] = with_divided_columns(tensors[name], scales)
            if fold:
                tensors |= {name: with_scaled_rows(tensors[name], fold.first_row, scales) for name in fold.producers}
        # Rounding comes last, since a later group may fold its scales into the rows of an earlier one.
        tensors |= {name: self._rounded(name, tensors[name], *given) for name, given in inputs.items()}
        return ModelSource(self._model.source.metadata, tensors)

    def _by_alpha(self, extremes: Mapping[InputGroup, Floats]) -> list[tuple[SmoothingGroup, float | None]]:
        """A recipe may give several alphas to the matrices of one group."""
        names: dict[tuple[InputGroup, float | None], list[str]] = defaultdict(list)
        for group in self._groups:
            for name in group.names:
                names[group, self.choices[name].alpha].append(name)
        return [
            (SmoothingGroup(replace(group, names=tuple(some)), self._model.tensors, extremes[group]), alpha)
            for (group, alpha), some in names.items()
        ]

    def _rounded(self, name: str, stored: Tensor, transform: InputTransform | None, covered: InputRange) -> Tensor:
        form = format_in_range(name, stored, self._formats[name], widen=self._widen)

        def codes(start: int, stop: int) -> Codes:
            with np.errstate(over="ignore"):
                return round_to_nearest(form, stored.matrix().rows(start, stop))

        return QuantizedTensor.of(stored.shape, form, codes, transform, input_range=covered)


def smoothing_choices(model: FloatModel, formats: Mapping[str, Format], options: QuantizeOptions) -> dict[str, Choice]:
    """The head is left alone, and so is a tower that text does not pass through."""
    roles, fuser = model.roles, ScaleFuser(model)
    choices: dict[str, Choice] = {}
    names = [name for name, form in formats.items() if roles[name] is Role.LINEAR and takes_activation_modes(form)]
    for group in model.input_groups(names):
        is_smoothed = options.method == "smoothquant" and (not options.folding or fuser.fold(group))
        choices |= {
            name: Choice(formats[name], alpha=options.first_alpha if is_smoothed else None) for name in group.names
        }
    if unreached := [name for name in names if name not in choices]:
        _log.info(
            "Text does not reach %d matrices, such as %s, so they are not calibrated.", len(unreached), unreached[0]
        )
    return {name: choices.get(name) or Choice(_dynamic(form)) for name, form in formats.items()}


def _dynamic(form: Format) -> Format:
    return replace(form, activations=DEFAULT_ACTIVATIONS) if isinstance(form, Tiled) and form.is_static else form


def _read_act_scales(
    arrays: Mapping[str, NDArray[Any]], origin: str, groups: Sequence[InputGroup], tensors: Mapping[str, Tensor]
) -> dict[InputGroup, Floats]:
    """Each channel's largest input, for the groups that `arrays` names. Other layers, such as the head, are skipped."""
    by_name = {name.removesuffix(".weight"): group for group in groups for name in group.names}
    templates = _templates()
    peaks: dict[InputGroup, Floats] = {}
    for key, values in arrays.items():
        named = [by_name[name] for name in _gguf_names(key.removesuffix(".weight"), templates) if name in by_name]
        if not named:
            continue
        widths = {group: tensors[group.names[0]].shape[-1] for group in named}
        group = next((group for group in named if values.shape == (widths[group],)), None)
        if group is None:
            raise InputError(
                f"{origin} is for another model: {key} has the shape {values.shape}, and that layer has "
                f"{widths[named[0]]} inputs."
            )
        if not ((values >= 0) & (values < 1e25)).all():
            raise InputError(f"{key} in {origin} holds a negative, huge or missing number. It must hold magnitudes.")
        peaks[group] = np.maximum(peaks.get(group, 0), values.astype(np.float32))
    if groups and not peaks:
        raise InputError(
            f"{origin} names no layer of this model. Use the checkpoint's names, or ones like {next(iter(by_name))}."
        )
    return peaks


def _templates() -> dict[str, list[str]]:
    """GGUF's names by a checkpoint's, both whole and from the layer's number on."""
    import gguf

    found = defaultdict(list, {rest: [f"blk.{_NUMBER}.{name}"] for rest, name in _OTHER_NAMES.items()})
    for kind, sources in gguf.TensorNameMap.block_mappings_cfg.items():
        name = gguf.TENSOR_NAMES.get(kind, "")
        for source in sources:
            found[source].append(name)
            if name.startswith("blk."):
                found[source.partition(f"{_NUMBER}.")[2]].append(name)
    return dict(found)


def _gguf_names(key: str, templates: Mapping[str, list[str]]) -> list[str]:
    if not (match := _NUMBERED.fullmatch(key)):
        return [key]
    start, number, rest = match.groups()
    # An image or audio tower numbers its layers too, and may name them alike.
    known = [] if re.search("vis|audio", start) else templates.get(rest, [])
    return [key, *(name.replace(_NUMBER, number) for name in (*templates.get(f"{start}{_NUMBER}.{rest}", []), *known))]
