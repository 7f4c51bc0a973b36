"""Measures how much a model's predictions suffer from errors in each matrix.

Plain rounding will not do for a probe. It also errs along the few directions that many inputs share, and on the tokens
that all others attend to. Those errors add up over a text, so they make some matrices seem five times as sensitive as
they are: error feedback all but removes them.

Probing each matrix by itself would take hundreds of passes. So one probe blurs all matrices of a kind, such as every
V projection, and one all matrices of a block; a kind's loss is then shared out in the ratio of its blocks'.
"""

import re
from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from nspeed.formats.source import Floats, Progress, matrix_shape
from nspeed.formats.weights.codes import Codes, decode
from nspeed.formats.weights.quantized import QuantizedTensor
from nspeed.formats.weights.transforms import InputTransform
from nspeed.quantize import weight_types
from nspeed.quantize.best.bit_allocation import stored_bytes
from nspeed.quantize.calibration.graph import CalibrationGraph
from nspeed.quantize.calibration.hessian import clip_outlier_tokens, variety
from nspeed.quantize.calibration.input_groups import InputGroup
from nspeed.quantize.calibration.runner import LayerwiseRunner
from nspeed.quantize.calibration.session import Session
from nspeed.quantize.calibration.store import Store
from nspeed.quantize.rounding import round_to_nearest

# The errors are those of 3 bits, which stand out from the rounding of activations. 8 bits hold them almost exactly.
_COARSE, BLURRED = weight_types.integers(3, 128), weight_types.integers(8, 128)
_MAIN_DIRECTIONS, _ODD_TOKENS = 16, 8
_CHUNK_VALUES = 1 << 18


class ProbeNoise:
    """For the matrices that read `inputs`, which has rows for each matrix of a stack, and none for a table."""

    def __init__(self, inputs: Sequence[Floats], transform: InputTransform | None) -> None:
        self._spared = [_spared_directions(rows, transform) for rows in inputs]

    def codes(self, tensor: QuantizedTensor) -> Iterator[Codes]:
        """The blurred tensor, in runs of rows of the format BLURRED."""
        rows, columns = matrix_shape(tensor.shape)
        each, step = rows // max(1, len(self._spared)), 16 * max(1, _CHUNK_VALUES // columns // 16)
        for part, spared in enumerate(self._spared or [np.empty((0, columns), np.float32)]):
            for start in range(part * each, (part + 1) * each, step):
                values = decode(tensor.format, tensor.codes(start, min(start + step, (part + 1) * each)))
                rounded = decode(_COARSE, round_to_nearest(_COARSE, values))
                rounded -= (rounded - values) @ spared.T @ spared
                yield round_to_nearest(BLURRED, rounded)


def _spared_directions(inputs: Floats, transform: InputTransform | None) -> Floats:
    """Orthonormal rows that span the inputs' main directions, and the tokens of the most unusual size.

    A token that all others attend to is huge where an MLP makes it, and tiny after a norm.
    """
    if not inputs.any():
        return inputs[:0]
    evened = np.concatenate(list(clip_outlier_tokens(inputs)))
    rows = transform.inputs(evened) if transform else evened
    most = min(rows.shape) // 8  # Most of the error must stay.
    products = rows @ rows.T  # There are few tokens, so this is much faster than an SVD.
    main = np.linalg.eigh(products).eigenvectors.T[::-1][: min(_MAIN_DIRECTIONS, most)] @ rows
    sizes = np.log(products.diagonal() + np.finfo(np.float32).tiny)
    odd = np.argsort(-np.abs(sizes - np.median(sizes)), kind="stable")[: min(_ODD_TOKENS, most // 2)]
    spared: Floats = np.linalg.qr(np.concatenate([main, rows[odd]]).T).Q.T
    return spared


# A bit more cuts a matrix's loss to a quarter, so a measurement that is off by a third costs little.
_WINDOWS, _WINDOW_TOKENS = 2, 128
_MOST_BLOCKS = 64  # Each probe runs the rest of the model, so their cost would grow with the square of the depth.
_CLOSING_TOKENS = 2
_FEWEST_TOKENS = 8
_LEAST_LOSS = 1e-12


def probe_windows(windows: Sequence[Sequence[int]]) -> list[list[int]]:
    """The first few that are varied enough to show what each matrix does. There may be none."""
    keep = _WINDOW_TOKENS - _CLOSING_TOKENS  # Some models need the special tokens that close a text.
    shortened = ([*window[:keep], *window[keep:][-_CLOSING_TOKENS:]] for window in windows)
    return [one for one in shortened if len(set(one)) >= _FEWEST_TOKENS and variety([one]) > 1 / 3][:_WINDOWS]


def blurred_bytes(route: CalibrationGraph, sites: Sequence[InputGroup], shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The most that one probe of these matrices keeps on the disk."""
    multiplied = [_used(route, block, shapes, looked_up=False) for block in _blocks(route, sites)]
    probes: list[Collection[str]] = [*multiplied, *_kinds(multiplied), *([name] for name in shapes)]
    return max(sum(stored_bytes(BLURRED, shapes[name]) for name in names) for names in probes)


def measure_sensitivity(
    session: Session, fine: Store, sites: Sequence[InputGroup], blurs: Mapping[str, ProbeNoise], progress: Progress
) -> dict[str, float]:
    """The loss that blurring each matrix of `fine` causes, where it is multiplied and where it is looked up."""
    from scipy.special import log_softmax

    route = session.route
    blocks = _blocks(route, sites)
    multiplied = [_used(route, block, blurs, looked_up=False) for block in blocks]
    kinds = _kinds(multiplied)
    reference = log_softmax(session.walk(fine).logits(), axis=1)
    likely = np.exp(reference)
    done, total = 0, sum(len(route.nodes) - block.start for block in blocks) + len(kinds) * len(route.nodes)

    def loss(walk: LayerwiseRunner, names: Collection[str], stop: int) -> float:
        nonlocal done
        done += len(route.nodes) - walk.position
        with session.store() as blurred:
            for name in names:
                tensor = fine.rounded[name]
                blurred.put(name, BLURRED, blurs[name].codes(tensor), tensor.transform)
            probe = walk.fork(ChainMap({name: blurred[name] for name in names}, fine))  # type: ignore[arg-type]  # Only read.
            probe.advance(stop)
        gaps = reference - log_softmax(probe.fork(fine).logits(), axis=1)
        progress(done, total)
        return _usual(np.einsum("ij,ij->i", likely, gaps))

    walk, of_blocks = session.walk(fine), []
    found = dict.fromkeys(blurs, 0.0)
    for block, names in zip(blocks, multiplied, strict=True):
        walk.advance(block.start)
        of_blocks.append(loss(walk, names, block.stop) if names else 0.0)
        for name in _used(route, block, blurs, looked_up=True):
            found[name] += loss(walk, [name], block.stop)
    for members in kinds:
        first = min(members.values())
        is_block = list(members) == multiplied[first]
        of_kind = of_blocks[first] if is_block else loss(session.walk(fine), members, len(route.nodes))
        of_all = sum(of_blocks[number] for number in members.values())
        for name, number in members.items():
            found[name] += of_kind * of_blocks[number] / of_all
    return found


def _usual(divergences: Floats) -> float:
    """A single token can give a third of the sum, by chance. Averaging the roots keeps it from deciding."""
    return max(float(np.sqrt(divergences.clip(0)).mean()) ** 2, _LEAST_LOSS)


def _kinds(multiplied: Sequence[Sequence[str]]) -> list[dict[str, int]]:
    """Each kind's matrices, with the numbers of their blocks."""
    kinds: dict[str, dict[str, int]] = defaultdict(dict)
    for number, names in enumerate(multiplied):
        for name in names:
            kinds[re.sub(r"\d+", "*", name)][name] = number
    return list(kinds.values())


def _blocks(route: CalibrationGraph, sites: Sequence[InputGroup]) -> list[range]:
    """A block begins where matrices read a norm: an attention or an MLP, or several of them in a deep model."""
    starts = [site.at for site in sites if route.nodes[route.nodes[site.at].inputs[0]].op == "norm"]
    starts = starts[:: 1 + len(starts) // (_MOST_BLOCKS + 1)]
    return [range(*ends) for ends in pairwise(sorted({0, *starts, sites[-1].at, len(route.nodes)}))]


def _used(route: CalibrationGraph, block: range, names: Collection[str], *, looked_up: bool) -> list[str]:
    nodes = (route.nodes[index] for index in block if (route.nodes[index].op == "embed") == looked_up)
    return list(dict.fromkeys(name for node in nodes for name in node.weights.values() if name in names))
