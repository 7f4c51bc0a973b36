"""Layer-wise quantization: rounds matrices in running order, each for the inputs that the rounded ones before it give.

An input transform may first make a matrix easier to round, by channel scales and a Hadamard rotation of blocks of
inputs. gptq.py has the arithmetic for one matrix, and calibration/hessian.py the Hessian of its inputs.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nspeed import ir
from nspeed.formats.save import check_finite
from nspeed.formats.source import Floats
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import Format, Tiled
from nspeed.quantize.calibration.gram import column_squares
from nspeed.quantize.calibration.graph import LayerwiseRunner
from nspeed.quantize.calibration.hessian import Hessian
from nspeed.quantize.calibration.input_groups import InputGroup, group_inputs
from nspeed.quantize.calibration.session import FloatModel, Session
from nspeed.quantize.calibration.store import Store
from nspeed.quantize.gptq import HessianFactor, factor_hessian
from nspeed.quantize.matrices import round_matrix, transformed
from nspeed.quantize.recipe import Choice
from nspeed.quantize.scales import format_in_range

# A larger block spreads an outlier further, but one group of activations gains nothing from more than its own size.
_ROTATIONS = (128, 64, 32, 16)
# Keeps an input that the calibration text never uses, or one with no weights, within this ratio of the median.
_FLOOR = 0.02
_WIDEST_SCALE = 256
# A channel scale goes with this power of its input's mean square, inversely.
_INPUT_POWER = 0.125


def gptq_choices(model: FloatModel, formats: Mapping[str, Format]) -> dict[str, Choice]:
    """Error feedback for each matrix that text reaches. An 8-bit head has nothing to gain, and is the largest."""
    names = [
        name
        for name, form in formats.items()
        if isinstance(form, Tiled) and (model.roles[name] is ir.Role.LINEAR or form.bits < 8)
    ]
    multiplied = {name for group in model.input_groups(names) if group.use.is_linear for name in group.names}
    return {name: Choice(form, error_feedback=name in multiplied) for name, form in formats.items()}


def rotation_size(width: int) -> int:
    return next((size for size in _ROTATIONS if width % size == 0), 0)


def _balancing_transform(diagonal: NDArray[Any], columns: Sequence[NDArray[Any]], hadamard: int) -> InputTransform:
    """`diagonal` is the Hessian's. `columns` has each matrix's squared column norms, or nothing for no channel scales.

    Once a block is rotated, its loss goes with the mean square of its weights times that of its inputs. Perfect error
    feedback would want only the weights' columns made equal, and RTN each column equal to its input. The powers here
    lie between those, and did best on held-out text. Random signs keep the channels' common mean from ending up in one.
    All blocks get weights of one mean square, so that a scale for a whole row fits each of them.
    """
    width = len(diagonal)
    scales = np.ones(width, np.float32)
    if columns:
        of_weights = _relative(sum(map(_relative, columns), np.zeros(width)))
        wanted = of_weights**0.5 / _relative(diagonal) ** _INPUT_POWER
        if hadamard:
            of_blocks = (of_weights / wanted**2).reshape(-1, hadamard).mean(axis=1)
            wanted *= np.repeat(np.sqrt(of_blocks / of_blocks.mean()), hadamard)
        wanted = np.clip(wanted, 1 / _WIDEST_SCALE, _WIDEST_SCALE)
        scales = wanted.astype(np.float16).astype(np.float32)  # The file then holds them in 16 bits.
    if hadamard:
        scales *= np.random.default_rng(width).choice(np.array([-1, 1], np.float32), width)
    return InputTransform(scales=scales, hadamard=hadamard)


def _relative(squares: NDArray[Any]) -> NDArray[Any]:
    usual = np.median(squares[squares > 0]) if squares.any() else 1.0
    relative: NDArray[Any] = squares / usual + _FLOOR
    return relative


def _column_squares(session: Session, name: str) -> NDArray[Any]:
    squares: NDArray[Any] = column_squares(session.model.tensors[name].matrix(), threads=session.threads)
    check_finite(name, squares)
    return squares


class GroupInputs:
    """What the matrices `names` of an input group read, and their input transform.

    `rows` has an array for each matrix of a stack, which may be the same one for several, and none for a table.
    """

    def __init__(self, session: Session, rows: Sequence[Floats], names: Sequence[str], choice: Choice) -> None:
        self.rows, self.names, self._session = rows, names, session
        self.transform: InputTransform | None = None
        if choice.has_transform:
            columns = [_column_squares(session, name) for name in names if choice.channel_scales]
            diagonal = np.mean([self._hessians[id(one)].diagonal for one in rows], axis=0)
            self.transform = _balancing_transform(diagonal, columns, choice.hadamard)
        self._factors: dict[tuple[int, int], HessianFactor] = {}

    @cached_property
    def _hessians(self) -> dict[int, Hessian]:
        """By the identity of their rows."""
        distinct = {id(rows): rows for rows in self.rows}
        return {key: Hessian(rows, self._session.variety, self._session.threads) for key, rows in distinct.items()}

    def hessian_factor(self, span: int, part: int) -> HessianFactor:
        rows = self.rows[part]
        if (span, id(rows)) not in self._factors:
            # They are large, so only those stay that other matrices of the stack share.
            shared = {key for key, count in Counter(map(id, self.rows)).items() if count > 1}
            self._factors = {key: factor for key, factor in self._factors.items() if key[1] in shared}
            blocks, options = self._hessians[id(rows)].blocks(self.transform), self._session.options
            factor = factor_hessian(blocks, span, options.damp, options.act_order, self._session.threads)
            self._factors[span, id(rows)] = factor
        return self._factors[span, id(rows)]


class LayerwiseQuantizer:
    """Puts the rounded matrices in `store`."""

    def __init__(self, session: Session, store: Store, choices: Mapping[str, Choice], *, widen: bool = True) -> None:
        self._session, self._store, self._choices, self._widen = session, store, choices, widen
        self._formats = {name: one.format for name, one in choices.items() if isinstance(one.format, Tiled)}
        self._tensors, self._runner = session.model.tensors, session.runner(store)

    def run(self, remaining: Callable[[Sequence[InputGroup], LayerwiseRunner], Iterable[InputGroup]]) -> None:
        """`remaining` leaves out the groups that a stopped run has finished."""
        for group in remaining(self._session.model.input_groups(self._formats), self._runner):
            for inputs in self.round_group(group):
                del inputs  # Their rows and Hessian must be freed before the model runs on.

    def round_group(self, group: InputGroup) -> Iterator[GroupInputs]:
        """Runs the model up to the group, and rounds it. Matrices that want one kind of transform share it."""
        rows = group_inputs(group, self._runner, self._tensors)
        sharing: dict[tuple[bool, int], list[str]] = defaultdict(list)
        for name in group.names:
            sharing[self._choices[name].channel_scales, self._choices[name].hadamard].append(name)
        for names in sharing.values():
            inputs = GroupInputs(self._session, rows, names, self._choices[names[0]])
            for name in names:
                self._round(name, inputs)
            yield inputs

    def _round(self, name: str, inputs: GroupInputs) -> None:
        matrix, threads = transformed(self._tensors[name].matrix(), inputs.transform), self._session.threads
        form = format_in_range(name, matrix, self._formats[name], widen=self._widen, threads=threads)
        factor_of = partial(inputs.hessian_factor, form.scale_span(matrix.shape[1]))
        runs = round_matrix(
            form, matrix, factor_of if self._choices[name].error_feedback else None, len(inputs.rows), threads
        )
        self._store.put(name, form, runs, inputs.transform)
