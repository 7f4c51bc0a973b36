"""Chooses each matrix's transform and bits for the methods auto and best, within a budget of bytes."""

import functools
import heapq
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from nspeed.errors import OptionError
from nspeed.formats.quality import QUALITY_BYTES
from nspeed.formats.save import QuantizedTensor, file_bytes
from nspeed.formats.source import ModelSource, Progress, matrix_shape
from nspeed.formats.weights import codes
from nspeed.formats.weights.codes import decode
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import Format, Tiled
from nspeed.quantize import weight_types
from nspeed.quantize.calibration import work
from nspeed.quantize.calibration.input_groups import InputGroup
from nspeed.quantize.calibration.session import FloatModel, Session
from nspeed.quantize.config import Scheme, Settings
from nspeed.quantize.gptq import factor_hessian, round_gptq
from nspeed.quantize.layerwise import LayerwiseQuantizer, rotation_size
from nspeed.quantize.mix.estimate import estimate_losses
from nspeed.quantize.mix.probes import NOISY, ProbeNoise, list_probes, measure_sensitivity, probe_windows
from nspeed.quantize.options import QuantizeOptions
from nspeed.quantize.recipe import Choice
from nspeed.utils.files import distinct_size_texts

# The probes start from a copy that is close to the model, and runs fast.
_FINE = weight_types.integers(5, 128)
# The header describes each format that is used, with and without a transform, and numbers them.
_BYTES_PER_FORMAT, _BYTES_PER_TENSOR = 1024, 2

# On AVX2, the others are bound by arithmetic, and decode far more slowly than integers of their bits.
_FAST_TRELLISES = ("tcq4",)
# Rotated weights are normal, so they need no zero point and few scales. One for a whole row gained nothing more.
_ROTATED_GROUP = 256
# Probes see few tokens, and can be off by this factor.
_PROBE_ERROR = 1.25

_log = logging.getLogger("nspeed")


class BitAllocator:
    """Mixed precision within `target_size`, or else within the size of the file that `formats` would give.

    `choices` starts with every matrix at the fewest bits, and `choose` spends the rest of the budget. The method auto
    estimates each matrix's sensitivity, and best measures it.
    """

    def __init__(
        self, model: FloatModel, formats: Mapping[str, Format], settings: Settings, options: QuantizeOptions
    ) -> None:
        assert isinstance(settings.scheme, Scheme)
        groups = model.input_groups([name for name, form in formats.items() if isinstance(form, Tiled)])
        self.choices = {name: Choice(form) for name, form in formats.items()}
        self._ladders: dict[str, Sequence[Tiled]] = {}  # Of the matrices whose bits no override has fixed.
        for group in groups:
            for name in group.names:
                form, width = formats[name], model.tensors[name].shape[-1]
                hadamard = rotation_size(width) if group.takes_transform else 0
                if not any(override.matches(name) for override in settings.overrides):
                    self._ladders[name] = ladder_of(settings.scheme, options.method, is_rotated=bool(hadamard))
                    form = self._ladders[name][0]
                self.choices[name] = Choice(form, group.use.is_linear, group.takes_transform, hadamard)
        self._shapes = {name: model.tensors[name].shape for name in self._ladders}
        least = self._least_bytes(model.source, groups)
        target = options.target_size or max(least, file_bytes(model.source, formats))
        if target < least:
            asked, needed = distinct_size_texts(target, least)
            raise OptionError(f"target_size {asked} is too small: at 2 bits, this model takes {needed}.")
        smallest, largest = (
            sum(stored_bytes(ladder[end], self._shapes[name]) for name, ladder in self._ladders.items())
            for end in (0, -1)
        )
        self._nbytes = min(target - least + smallest, largest)
        self.growth = self._nbytes - smallest  # The most that `choose` adds to the file that `choices` give.
        self._groups = model.input_groups(self._shapes) if options.method == "best" else []
        self.probes = list_probes(model.calibration_graph, self._groups) if self._groups else []
        noisy = max((self._stored(NOISY, probe.names) for probe in self.probes), default=0)
        # The most that the probes keep on the disk.
        self.probe_bytes = self._stored(_FINE, self._shapes) + noisy if self.probes else 0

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
        slack = _BYTES_PER_FORMAT * len(weight_types.INTEGERS) // 2 + _BYTES_PER_TENSOR * len(formats) + QUALITY_BYTES
        return file_bytes(ModelSource(source.metadata, tensors), formats) + slack

    def expected_work(self, session: Session) -> float:
        """That of `choose`. Each probe rounds its matrices twice, and runs the rest of the model."""
        nodes, tensors = session.model.calibration_graph.nodes, session.model.tensors
        tokens = sum(map(len, probe_windows(session.windows))) if self.probes else 0
        if not tokens:
            return 0.0
        starts = (0, 0, 0, *(probe.start for probe in self.probes))
        products = sum(work.products(nodes[start:], tensors) for start in starts)
        rounded = [*self.choices, *2 * [name for probe in self.probes for name in probe.names]]
        weights = sum(math.prod(tensors[name].shape) for name in rounded)
        return tokens * products * work.QUANTIZED + weights * work.NEAREST

    def choose(self, session: Session, progress: Progress) -> dict[str, Choice]:
        """`choices`, with the bits that fill the budget."""
        losses = estimate_losses(session.model.graph, {name: one.shape for name, one in session.model.tensors.items()})
        if self.probes and (windows := probe_windows(session.windows)):
            _log.info("Measuring how sensitive each matrix is.")
            losses = _tempered(self._probe(replace(session, windows=windows), progress), losses)
        elif self.probes:
            _log.warning("The calibration text is too poor to show which matrices need more bits, so a rule decides.")
        formats = allocate_bits(self._nbytes, self._ladders, self._shapes, losses)
        return self.choices | {name: replace(self.choices[name], format=form) for name, form in formats.items()}

    def _probe(self, session: Session, progress: Progress) -> dict[str, float]:
        plain = {name: replace(self.choices[name], format=_FINE, error_feedback=False) for name in self._shapes}
        noise: dict[str, ProbeNoise] = {}
        with session.store() as fine:
            quantizer = LayerwiseQuantizer(session, fine, plain)
            for group in self._groups:
                for inputs in quantizer.round_group(group):
                    noise |= dict.fromkeys(inputs.names, ProbeNoise(inputs.rows, inputs.transform))
            return measure_sensitivity(session, fine, self.probes, noise, progress)


def _tempered(measured: Mapping[str, float], estimated: Mapping[str, float]) -> dict[str, float]:
    """Moves each measured loss halfway to its estimate, but no further than a probe can be off."""
    factor = sum(measured.values()) / sum(estimated[name] for name in measured)
    return {
        name: min(max(math.sqrt(loss * factor * estimated[name]), loss / _PROBE_ERROR), loss * _PROBE_ERROR)
        for name, loss in measured.items()
    }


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
    nbytes: int,
    ladders: Mapping[str, Sequence[Tiled]],
    shapes: Mapping[str, tuple[int, ...]],
    losses: Mapping[str, float],
) -> dict[str, Tiled]:
    """Greedily takes the upgrade that saves the most per byte.

    `losses` are what equally coarse codes cost each matrix. Its ladder has the formats to choose from, the smallest
    first. All matrices must fit in that one.
    """
    rungs = dict.fromkeys(shapes, 0)
    left = nbytes - sum(stored_bytes(ladders[name][0], shape) for name, shape in shapes.items())

    def next_upgrade(name: str) -> list[tuple[float, int, str]]:
        if rungs[name] + 1 == len(ladders[name]):
            return []
        coarse, fine = ladders[name][rungs[name] : rungs[name] + 2]
        extra = stored_bytes(fine, shapes[name]) - stored_bytes(coarse, shapes[name])
        # A table in small groups can be larger than the integer above it. That step is free, and goes first.
        return [(losses[name] * (_distortion(fine) - _distortion(coarse)) / max(extra, 1), extra, name)]

    upgrades = sorted(one for name in rungs for one in next_upgrade(name))
    while upgrades:
        _, extra, name = heapq.heappop(upgrades)
        if extra <= left:
            left -= extra
            rungs[name] += 1
            for upgrade in next_upgrade(name):
                heapq.heappush(upgrades, upgrade)
    return {name: ladders[name][rung] for name, rung in rungs.items()}


@functools.cache
def ladder_of(scheme: Scheme, method: str, *, is_rotated: bool) -> Sequence[Tiled]:
    """The formats that a matrix may get, from 2 to 8 bits. A table that the user names is the one of 4 bits."""
    schemes = {bits: replace(scheme, weight_dtype=f"int{bits}") for bits in range(2, 9)}
    if is_rotated:
        wants_all = method == "best" or scheme.weight_dtype in weight_types.TRELLISES
        names = {int(name[-1]): name for name in (weight_types.TRELLISES if wants_all else _FAST_TRELLISES)}
        for bits, one in schemes.items():
            name = names.get(bits, one.weight_dtype)
            schemes[bits] = replace(one, weight_dtype=name, alg="sym", group_size=_ROTATED_GROUP)
    if scheme.weight_dtype in weight_types.TABLES:
        schemes[4] = scheme
    return [form for one in schemes.values() if isinstance(form := one.format, Tiled)]


def _unread(start: int, stop: int) -> NoReturn:
    raise AssertionError("a size needs no codes")
