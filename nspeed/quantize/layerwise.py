"""Rounds a model's matrices in running order, each for the inputs that the rounded ones before it give."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nspeed.formats.source import Floats, Progress, Tensor
from nspeed.formats.weights.codes import Codes
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import Tiled
from nspeed.quantize.calibration.hessian import energies, hessian_of, variety
from nspeed.quantize.calibration.input_groups import InputGroup, find_sites, site_inputs
from nspeed.quantize.calibration.runner import LayerwiseRunner
from nspeed.quantize.calibration.session import Session
from nspeed.quantize.calibration.store import Store
from nspeed.quantize.config import Method
from nspeed.quantize.gptq import CHUNK_ROWS, HessianFactor, plan_feedback, round_with_feedback
from nspeed.quantize.input_transforms import balancing_transform
from nspeed.quantize.recipe import Choice
from nspeed.quantize.rounding import round_to_nearest
from nspeed.quantize.rtn import format_in_range

_NOTES = 10

_log = logging.getLogger("nspeed")


class Inputs:
    """What some matrices of a site read, after their transform."""

    def __init__(
        self, rows: Sequence[Floats], variety: float, matrices: Mapping[str, Tensor], wanted: Choice, method: Method
    ) -> None:
        self.rows, self.names, self._variety, self._method = rows, list(matrices), variety, method
        self._energies: list[Floats] = []
        self.transform: InputTransform | None = None
        if wanted.has_transform:
            self._energies = [energies(one, variety) for one in rows]
            pooled = np.mean(self._energies, axis=0)
            self.transform = balancing_transform(pooled, matrices, wanted.channel_scales, wanted.hadamard)
        self._latest: dict[tuple[int, int], HessianFactor] = {}

    def feedback(self, span: int, part: int = 0) -> HessianFactor:
        if (span, part) not in self._latest:
            self._latest = {}  # A wide one takes hundreds of megabytes.
            moments = hessian_of(self.rows[part], self._variety, self._energies[part] if self._energies else None)
            if self.transform:
                moments = self.transform.inputs(np.ascontiguousarray(self.transform.inputs(moments).T))
            self._latest[span, part] = plan_feedback(moments, span, self._method.damp, self._method.act_order)
        return self._latest[span, part]


class Rounder:
    """Fills `store`."""

    def __init__(
        self, session: Session, store: Store, choices: Mapping[str, Choice], method: Method, *, widen: bool = True
    ) -> None:
        self._session, self._store, self._method = session, store, method
        self._tensors, self._variety = session.source.tensors, variety(session.windows)
        self._choices, self._widen = choices, widen

    def run(self, progress: Progress) -> None:
        names = {name for name, choice in self._choices.items() if isinstance(choice.format, Tiled)}
        sites, walk = find_sites(self._session.route, names), self._session.walk(self._store)
        sizes = [sum(math.prod(self._tensors[name].shape) for name in site.names) for site in sites]
        for number, site in enumerate(sites):
            self._round_site(site, walk)
            progress(sum(sizes[: number + 1]), sum(sizes))
            if len(sites) > 2 * _NOTES and (number + 1) % -(-len(sites) // _NOTES) == 0:
                _log.info("Rounded up to %s.", site.names[-1].removesuffix(".weight"))

    def _round_site(self, site: InputGroup, walk: LayerwiseRunner) -> None:
        """A call of its own, so that one site's inputs and moments are freed before the walk to the next."""
        for inputs in self.inputs_at(site, walk):
            self.round(inputs)

    def inputs_at(self, site: InputGroup, walk: LayerwiseRunner) -> Iterator[Inputs]:
        """Walk to the site. Matrices that want the same kind of transform share one."""
        rows = site_inputs(site, walk, self._tensors)
        sharing: dict[tuple[bool, int], list[str]] = defaultdict(list)
        for name in site.names:
            sharing[self._choices[name].channel_scales, self._choices[name].hadamard].append(name)
        for names in sharing.values():
            matrices = {name: self._tensors[name] for name in names}
            yield Inputs(rows, self._variety, matrices, self._choices[names[0]], self._method)

    def round(self, inputs: Inputs) -> None:
        for name in inputs.names:
            matrix = _transformed(self._tensors[name].matrix(), inputs.transform)
            form = format_in_range(name, matrix, self._format(name), widen=self._widen)
            self._store.put(name, form, self._codes(name, form, matrix, inputs), inputs.transform)

    def _format(self, name: str) -> Tiled:
        form = self._choices[name].format
        assert isinstance(form, Tiled)
        return form

    def _codes(self, name: str, form: Tiled, matrix: Tensor, inputs: Inputs) -> Iterator[Codes]:
        span = form.scale_span(matrix.shape[1])
        each = matrix.shape[0] // max(1, len(inputs.rows))
        # Even chunks, since a small last one would pay the full price per input.
        step = -(-each // -(-each // CHUNK_ROWS))
        for part in range(matrix.shape[0] // each):
            for start in range(part * each, (part + 1) * each, step):
                with np.errstate(over="ignore"):
                    rows = matrix.rows(start, min(start + step, (part + 1) * each))
                    if self._choices[name].feedback:
                        codes = round_with_feedback(form, rows, inputs.feedback(span, part))
                    else:
                        codes = round_to_nearest(form, rows)
                yield codes


def _transformed(matrix: Tensor, transform: InputTransform | None) -> Tensor:
    if transform is None:
        return matrix
    return Tensor(matrix.shape, lambda start, stop: transform.weights(matrix.rows(start, stop)))
