"""The course of a calibrated run: it keeps its finished work, and tells how much is left."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import starmap
from pathlib import Path
from typing import TypeVar

import numpy as np

from nspeed import ir
from nspeed.formats.save import QuantizedTensor
from nspeed.formats.source import Floats, ModelSource, Progress
from nspeed.formats.weights.codes import PANEL_ROWS, Codes
from nspeed.formats.weights.weight_format import Format, Tiled
from nspeed.quantize.calibration import loss, work
from nspeed.quantize.calibration.fingerprint import fingerprint
from nspeed.quantize.calibration.graph import LayerwiseRunner
from nspeed.quantize.calibration.input_groups import InputGroup
from nspeed.quantize.calibration.journal import Journal, format_record, open_journal, recorded_format
from nspeed.quantize.calibration.meter import duration_text, expected_seconds
from nspeed.quantize.calibration.session import Session
from nspeed.quantize.calibration.store import Store
from nspeed.quantize.recipe import Choice
from nspeed.quantize.rtn import round_to_nearest
from nspeed.quantize.scales import formats_in_range

_T = TypeVar("_T")

_LONG_SECONDS = 120
_PROGRESS_NOTES = 10

_log = logging.getLogger("nspeed")


class Run:
    """Its steps come in the order of its methods. One that `is_smoothed` has no layer-wise rounding, and no journal.

    `search` is the work of a method's own search, in the units of calibration/work.py. `checks_range` tells whether
    `formats_in_range` will be called.
    """

    def __init__(
        self,
        session: Session,
        choices: Mapping[str, Choice],
        search: float,
        *,
        checks_range: bool = True,
        is_smoothed: bool = False,
    ) -> None:
        self._session, self._choices, self._search = session, choices, search
        self._journal: Journal | None = None
        model, self._meter = session.model, session.meter
        weights = sum(math.prod(tensor.shape) for tensor in model.tensors.values())
        self._reading, self._writing = weights * work.READ, weights * work.WRITE
        self._measuring = loss.expected_work(model) + self._reading + is_smoothed * weights * work.NEAREST
        tiled = [name for name, choice in choices.items() if isinstance(choice.format, Tiled)]
        self._groups = [] if is_smoothed else model.input_groups(tiled)
        total = (checks_range + (not is_smoothed)) * self._reading + search + self._work_from(self._groups, 0)
        if (seconds := expected_seconds(total, session.threads)) > _LONG_SECONDS:
            quicker = "int8 needs none. `ns-quantize --method rtn` is quick too, but loses more."
            _log.info("Calibrating will take about %s. %s", duration_text(seconds), quicker)
        self._meter.plan(total)

    def formats_in_range(self, *, widen: bool) -> dict[str, Format]:
        """As in scales.py. A refusal then comes before the long work."""
        session, names, found = self._session, list(self._choices), dict[str, Format]()
        with self._meter.phase(self._reading) as progress:
            for start in range(0, len(names), step := 4 * session.threads):
                some = {name: self._choices[name].format for name in names[start : start + step]}
                found |= formats_in_range(session.model.tensors, some, widen=widen, threads=session.threads)
                progress(len(found), len(names))
        return found

    @contextmanager
    def resumable(self, output: Path, request: object) -> Iterator[Store]:
        """The store for `remaining`. The repr of `request` has all that decides the search, besides the options."""
        session = self._session
        with self._meter.phase(self._reading) as progress:
            identity = fingerprint(session, (request, self._choices), progress)
        with open_journal(output, identity) as journal:
            self._journal = journal
            if journal and journal.has_work:
                self._search *= journal.choices is None
                left = self._search + self._work_from(self._groups, len(journal.steps))
                time_left = duration_text(expected_seconds(left, session.threads))
                place = _place(journal.steps[-1][-1].name) if journal.steps else "the choice of bits"
                _log.info("Resuming a stopped run after %s, with about %s left.", place, time_left)
                self._meter.plan(left)
            with Store(session.model.tensors, session.folder, journal.matrices if journal else None) as store:
                yield store

    def search(self, choose: Callable[[Progress], Mapping[str, Choice]]) -> Mapping[str, Choice]:
        """What `choose` returns, or what it returned in the run that was stopped."""
        if self._journal and (kept := self._journal.choices) is not None:
            self._choices = {name: Choice(**one | {"format": recorded_format(one["format"])}) for name, one in kept}
            return self._choices
        with self._meter.phase(self._search) as progress:
            self._choices = choose(progress)
        if self._journal:
            self._journal.add_choices(
                [(name, {**vars(one), "format": format_record(one.format)}) for name, one in self._choices.items()]
            )
        return self._choices

    def remaining(self, store: Store, groups: Sequence[InputGroup], runner: LayerwiseRunner) -> Iterator[InputGroup]:
        """The groups that are still to be rounded. What `store` has gained is kept before the next one is given."""
        finished = list(self._journal.steps) if self._journal else []
        self._meter.plan(self._work_from(groups, len(finished)))
        for number, (group, (forward, rounding)) in enumerate(zip(groups, self._group_work(groups), strict=True)):
            if number < len(finished):
                if len(finished) < len(groups):
                    # Its matrices come back only now, since a table that is also the head was read as floats.
                    with self._meter.phase(forward):
                        runner.advance(group.at)
                for placed in finished[number]:
                    store.adopt(placed)
                continue
            before, each = len(store.placed), rounding / sum(math.prod(store.tensors[one].shape) for one in group.names)
            store.count = self._meter.counter(each)
            with self._meter.phase(forward + rounding):
                yield group
                if self._journal:
                    self._journal.add_step(store.placed[before:])
            if len(groups) > 2 * _PROGRESS_NOTES and (number + 1) % -(-len(groups) // _PROGRESS_NOTES) == 0:
                _log.info("Quantized as far as %s.", _place(group.names[-1]))
        runner.values = {}

    def finish(self, store: Store, formats: Mapping[str, Format], save: Callable[[ModelSource, Progress], _T]) -> _T:
        """Gives `save` the model with its rounded matrices, and with what it lost."""
        metadata = self._session.model.source.metadata
        with self._meter.phase(self._measuring):
            store.count = self._meter.counter(work.NEAREST)
            self._round_the_rest(store, formats)
            if quality := loss.measure(self._session, store, formats):
                metadata = {**metadata, **quality.metadata()}
        with self._meter.phase(self._writing) as progress:
            return save(ModelSource(metadata, {**store.tensors, **store.rounded}), progress)

    def _round_the_rest(self, store: Store, formats: Mapping[str, Format]) -> None:
        """SmoothQuant leaves its rounding for later, and the measurement needs it done."""
        rest = {name: form for name, form in formats.items() if isinstance(form, Tiled) and name not in store.rounded}
        for name in (name for group in self._session.model.input_groups(rest) for name in group.names):
            tensor = store.tensors[name]
            runs = tensor.matrix().blocks(PANEL_ROWS)
            if isinstance(tensor, QuantizedTensor):
                store.put(name, tensor.format, starmap(tensor.codes, runs), tensor.transform, tensor.input_range)
            else:
                store.put(name, rest[name], (_nearest(rest[name], tensor.matrix().rows(*run)) for run in runs))

    def _group_work(self, groups: Sequence[InputGroup]) -> Iterator[tuple[float, float]]:
        """For each group, the work of running the model up to it, and of rounding it."""
        model, tokens, position = self._session.model, self._session.tokens, 0
        nodes = model.calibration_graph.nodes
        for group in groups:
            forward = tokens * work.QUANTIZED * work.products(nodes[position : group.at], model.tensors)
            feedback = {name: self._choices[name].error_feedback for name in group.names}
            rounding = sum(work.rounding(model.tensors[name].shape, error_feedback=feedback[name]) for name in feedback)
            if any(feedback.values()):
                shape, node = model.tensors[group.names[0]].shape, nodes[group.at]
                parts = math.prod(shape[:-2]) if group.use in (ir.WeightUse.PER_HEAD, ir.WeightUse.EXPERT_OUT) else 1
                rounding += parts * work.hessian(tokens * min(1, node.attrs.get("used", parts) / parts), shape[-1])
                if group.use is ir.WeightUse.EXPERT_OUT:  # Its inputs take two thirds of the node's work, in floats.
                    rounding += tokens * work.products([node], model.tensors) * 2 / 3
            position = group.at
            yield forward, rounding

    def _work_from(self, groups: Sequence[InputGroup], finished: int) -> float:
        """All that follows the search, if the first groups need only be run again."""
        parts = list(self._group_work(groups)) if finished < len(groups) else []
        rounding = sum(forward for forward, _ in parts) + sum(rounding for _, rounding in parts[finished:])
        return rounding + self._measuring + self._writing


def _nearest(form: Tiled, rows: Floats) -> Codes:
    with np.errstate(over="ignore"):
        return round_to_nearest(form, rows)


def _place(name: str) -> str:
    return name.removesuffix(".weight")
