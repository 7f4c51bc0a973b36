"""The method "best": channel scales, rotation and error feedback, and bits by each matrix's measured sensitivity."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from nspeed.errors import OptionError
from nspeed.formats.save import file_bytes
from nspeed.formats.source import ModelSource, Progress
from nspeed.formats.weights.quantized import QuantizedTensor
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import Format, Tiled
from nspeed.quantize import weight_types
from nspeed.quantize.best.bit_allocation import share_bytes, stored_bytes
from nspeed.quantize.best.sensitivity import ProbeNoise, blurred_bytes, measure_sensitivity, probe_windows
from nspeed.quantize.calibration.input_groups import find_sites
from nspeed.quantize.calibration.session import Session, route_of
from nspeed.quantize.config import Method, Settings
from nspeed.quantize.input_transforms import rotation_size
from nspeed.quantize.layerwise import Rounder
from nspeed.quantize.recipe import Choice
from nspeed.quantize.scheme import Scheme
from nspeed.utils.files import distinct_size_texts

# The probes start from a copy that is close to the model, and runs fast.
_FINE = weight_types.integers(5, 128)
# The header describes each format that is used, with and without a transform, and numbers them.
_BYTES_PER_FORMAT, _BYTES_PER_TENSOR = 1024, 2

_log = logging.getLogger("nspeed")


class Best:
    """The budget is `target_size`, or else the size of the file that `formats` would give."""

    def __init__(self, source: ModelSource, formats: Mapping[str, Format], settings: Settings, method: Method) -> None:
        assert isinstance(settings.scheme, Scheme)
        self._method, self._ladder = method, _ladder(settings.scheme)
        self._sites = find_sites(route_of(source), [name for name, form in formats.items() if isinstance(form, Tiled)])
        self.choices = {name: Choice(form) for name, form in formats.items()}
        self._free = []
        for site in self._sites:
            for name in site.names:
                is_fixed = any(override.matches(name) for override in settings.overrides)
                self._free += [] if is_fixed else [name]
                form, turned = formats[name] if is_fixed else self._ladder[0], site.takes_transform
                hadamard = rotation_size(source.tensors[name].shape[-1]) if turned else 0
                self.choices[name] = Choice(form, site.kind != "embed", turned, hadamard)
        least = self._least_bytes(source)
        target = method.target_size or max(least, file_bytes(source, formats))
        if target < least:
            asked, needed = distinct_size_texts(target, least)
            raise OptionError(f"target_size {asked} is too small: at 2 bits, this model takes {needed}.")
        self._shapes = {name: source.tensors[name].shape for name in self._free}
        smallest, largest = self._stored(self._ladder[0]), self._stored(self._ladder[-1])
        self._nbytes = min(target - least + smallest, largest)
        self.growth = self._nbytes - smallest  # The most that `choose` adds to the file that `choices` give.
        route, self.probe_bytes = route_of(source), 0
        if self._free:
            self.probe_bytes = self._stored(_FINE) + blurred_bytes(route, find_sites(route, self._free), self._shapes)

    def _stored(self, form: Tiled) -> int:
        return sum(stored_bytes(form, shape) for shape in self._shapes.values())

    def _least_bytes(self, source: ModelSource) -> int:
        tensors, random = dict(source.tensors), np.random.default_rng(0)
        for site in self._sites:
            shape = tensors[site.names[0]].shape
            # Only its size counts, and that it differs from the others.
            scales = (1 + random.random(shape[-1])).astype(np.float16).astype(np.float32)
            transform = InputTransform(scales=scales, hadamard=rotation_size(shape[-1]))
            for name in site.names if site.takes_transform else ():
                form = self.choices[name].format
                assert isinstance(form, Tiled)
                tensors[name] = QuantizedTensor.of(tensors[name].shape, form, _unread, transform)
        formats = {name: choice.format for name, choice in self.choices.items()}
        slack = _BYTES_PER_FORMAT * len(self._ladder) // 2 + _BYTES_PER_TENSOR * len(formats)
        return file_bytes(ModelSource(source.metadata, tensors), formats) + slack

    def choose(self, session: Session, progress: Progress) -> dict[str, Choice]:
        """`choices`, with the bits that fill the budget."""
        losses: Mapping[str, float] = {name: math.prod(shape) for name, shape in self._shapes.items()}
        if self._free and (windows := probe_windows(session.windows)):
            _log.info("Measuring how sensitive each matrix is.")
            losses = self._probe(replace(session, windows=windows), progress)
        elif self._free:
            _log.warning("The calibration text is too poor to show which matrices need more bits, so all get the same.")
        formats = share_bytes(self._nbytes, self._ladder, self._shapes, losses)
        return self.choices | {name: replace(self.choices[name], format=form) for name, form in formats.items()}

    def _probe(self, session: Session, progress: Progress) -> dict[str, float]:
        plain = {name: replace(self.choices[name], format=_FINE, feedback=False) for name in self._free}
        sites = find_sites(session.route, self._free)
        blurs: dict[str, ProbeNoise] = {}
        with session.store() as fine:
            rounder, walk = Rounder(session, fine, plain, self._method), session.walk(fine)
            for site in sites:
                for inputs in rounder.inputs_at(site, walk):
                    rounder.round(inputs)
                    blurs |= dict.fromkeys(inputs.names, ProbeNoise(inputs.rows, inputs.transform))
            return measure_sensitivity(session, fine, sites, blurs, progress)


def _ladder(scheme: Scheme) -> Sequence[Tiled]:
    """Whole numbers, since they run fastest. A table that the user names takes the place of int4."""
    table = scheme.weight_dtype if scheme.weight_dtype in weight_types.TABLES else None
    formats = [
        replace(scheme, weight_dtype=table if table and one == "int4" else one).format for one in weight_types.INTEGERS
    ]
    return [form for form in formats if isinstance(form, Tiled)]


def _unread(start: int, stop: int) -> NoReturn:
    raise AssertionError("a size needs no codes")
