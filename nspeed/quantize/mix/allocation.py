"""Chooses each matrix's transform and bits for the method best, within a budget of bytes."""

import functools
import heapq
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from nspeed.errors import OptionError
from nspeed.formats.save import QuantizedTensor, file_bytes
from nspeed.formats.source import ModelSource, Progress, matrix_shape
from nspeed.formats.weights import codes
from nspeed.formats.weights.codes import decode
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import Format, Tiled
from nspeed.quantize import weight_types
from nspeed.quantize.calibration.input_groups import InputGroup
from nspeed.quantize.calibration.session import FloatModel, Session
from nspeed.quantize.config import Scheme, Settings
from nspeed.quantize.gptq import factor_hessian, round_gptq
from nspeed.quantize.layerwise import LayerwiseQuantizer, rotation_size
from nspeed.quantize.mix.probes import NOISY, ProbeNoise, list_probes, measure_sensitivity, probe_windows
from nspeed.quantize.recipe import Choice
from nspeed.utils.files import distinct_size_texts

# The probes start from a copy that is close to the model, and runs fast.
_FINE = weight_types.integers(5, 128)
# The header describes each format that is used, with and without a transform, and numbers them.
_BYTES_PER_FORMAT, _BYTES_PER_TENSOR = 1024, 2

_log = logging.getLogger("nspeed")


class BitAllocator:
    """Mixed precision within `target_size`, or else within the size of the file that `formats` would give.

    `choices` starts with every matrix at the fewest bits, and `choose` spends the rest of the budget.
    """

    def __init__(
        self, model: FloatModel, formats: Mapping[str, Format], settings: Settings, target_size: int | None
    ) -> None:
        assert isinstance(settings.scheme, Scheme)
        self._ladder = _ladder(settings.scheme)
        groups = model.input_groups([name for name, form in formats.items() if isinstance(form, Tiled)])
        self.choices = {name: Choice(form) for name, form in formats.items()}
        self._shapes: dict[str, tuple[int, ...]] = {}  # Of the matrices whose bits no override has fixed.
        for group in groups:
            for name in group.names:
                form, shape = formats[name], model.tensors[name].shape
                if not any(override.matches(name) for override in settings.overrides):
                    form, self._shapes[name] = self._ladder[0], shape
                hadamard = rotation_size(shape[-1]) if group.takes_transform else 0
                self.choices[name] = Choice(form, group.use.is_linear, group.takes_transform, hadamard)
        least = self._least_bytes(model.source, groups)
        target = target_size or max(least, file_bytes(model.source, formats))
        if target < least:
            asked, needed = distinct_size_texts(target, least)
            raise OptionError(f"target_size {asked} is too small: at 2 bits, this model takes {needed}.")
        smallest, largest = (self._stored(form, self._shapes) for form in (self._ladder[0], self._ladder[-1]))
        self._nbytes = min(target - least + smallest, largest)
        self.growth = self._nbytes - smallest  # The most that `choose` adds to the file that `choices` give.
        self._groups = model.input_groups(self._shapes)
        self._probes = list_probes(model.calibration_graph, self._groups) if self._groups else []
        noisy = max((self._stored(NOISY, probe.names) for probe in self._probes), default=0)
        self.probe_bytes = self._stored(_FINE, self._shapes) + noisy  # The most that the probes keep on the disk.

    def _stored(self, form: Tiled, names: Iterable[str]) -> int:
        return sum(stored_bytes(form, self._shapes[name]) for name in names)

    def _least_bytes(self, source: ModelSource, groups: Sequence[InputGroup]) -> int:
        """The size of the file with the smallest formats, and with its transforms."""
        tensors, random = dict(source.tensors), np.random.default_rng(0)
        for group in groups:
            shape = tensors[group.names[0]].shape
            # Only its size counts, and that it differs from the others.
            scales = (1 + random.random(shape[-1])).astype(np.float16).astype(np.float32)
            transform = InputTransform(scales=scales, hadamard=rotation_size(shape[-1]))
            for name in group.names if group.takes_transform else ():
                form = self.choices[name].format
                assert isinstance(form, Tiled)
                tensors[name] = QuantizedTensor.of(tensors[name].shape, form, _unread, transform)
        formats = {name: choice.format for name, choice in self.choices.items()}
        slack = _BYTES_PER_FORMAT * len(self._ladder) // 2 + _BYTES_PER_TENSOR * len(formats)
        return file_bytes(ModelSource(source.metadata, tensors), formats) + slack

    def choose(self, session: Session, progress: Progress) -> dict[str, Choice]:
        """`choices`, with the bits that fill the budget."""
        losses: Mapping[str, float] = {name: math.prod(shape) for name, shape in self._shapes.items()}
        if self._shapes and (windows := probe_windows(session.windows)):
            _log.info("Measuring how sensitive each matrix is.")
            losses = self._probe(replace(session, windows=windows), progress)
        elif self._shapes:
            _log.warning("The calibration text is too poor to show which matrices need more bits, so all get the same.")
        formats = allocate_bits(self._nbytes, self._ladder, self._shapes, losses)
        return self.choices | {name: replace(self.choices[name], format=form) for name, form in formats.items()}

    def _probe(self, session: Session, progress: Progress) -> dict[str, float]:
        plain = {name: replace(self.choices[name], format=_FINE, error_feedback=False) for name in self._shapes}
        noise: dict[str, ProbeNoise] = {}
        with session.store() as fine:
            quantizer = LayerwiseQuantizer(session, fine, plain)
            for group in self._groups:
                for inputs in quantizer.round_group(group):
                    noise |= dict.fromkeys(inputs.names, ProbeNoise(inputs.rows, inputs.transform))
            return measure_sensitivity(session, fine, self._probes, noise, progress)


def stored_bytes(form: Tiled, shape: tuple[int, ...]) -> int:
    return math.prod(codes.tiled_shape(form, *matrix_shape(shape)))


@functools.cache
def _distortion(form: Tiled) -> float:
    """The squared error on normal values, which is what rotated weights are."""
    width = form.group or 256
    values = np.random.default_rng(0).standard_normal((256, width), np.float32)
    no_feedback = factor_hessian(np.eye(width, dtype=np.float32), width, 0.0, False)
    return float(np.square(values - decode(form, round_gptq(form, values, no_feedback))).mean())


def allocate_bits(
    nbytes: int, ladder: Sequence[Tiled], shapes: Mapping[str, tuple[int, ...]], losses: Mapping[str, float]
) -> dict[str, Tiled]:
    """Greedily takes the upgrade that saves the most per byte.

    `losses` are what equally coarse codes cost each matrix. `ladder` has the formats to choose from, the smallest
    first. All matrices must fit in that one.
    """
    sizes = {name: [stored_bytes(form, shape) for form in ladder] for name, shape in shapes.items()}
    savings = -np.diff([_distortion(form) for form in ladder])
    rungs = dict.fromkeys(shapes, 0)
    left = nbytes - sum(one[0] for one in sizes.values())

    def next_upgrade(name: str) -> list[tuple[float, int, str]]:
        if (rung := rungs[name]) == len(savings):
            return []
        extra = sizes[name][rung + 1] - sizes[name][rung]
        return [(-losses[name] * savings[rung] / extra, extra, name)]

    upgrades = sorted(one for name in rungs for one in next_upgrade(name))
    while upgrades:
        _, extra, name = heapq.heappop(upgrades)
        if extra <= left:
            left -= extra
            rungs[name] += 1
            for upgrade in next_upgrade(name):
                heapq.heappush(upgrades, upgrade)
    return {name: ladder[rung] for name, rung in rungs.items()}


def _ladder(scheme: Scheme) -> Sequence[Tiled]:
    """The formats to mix are integers, since they run fastest. A table that the user names replaces int4."""
    table = scheme.weight_dtype if scheme.weight_dtype in weight_types.TABLES else None
    formats = [
        replace(scheme, weight_dtype=table if table and one == "int4" else one).format for one in weight_types.INTEGERS
    ]
    return [form for form in formats if isinstance(form, Tiled)]


def _unread(start: int, stop: int) -> NoReturn:
    raise AssertionError("a size needs no codes")
