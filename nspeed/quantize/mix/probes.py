"""Measures how much a model's predictions suffer from errors in each matrix.

RTN will not do for a probe. It also errs along the few directions that many inputs share, and on attention
sinks. Those errors add up over a text, so they make some matrices seem five times as sensitive as
they are: error feedback all but removes them.

Probing each matrix by itself would take hundreds of passes. So one probe adds noise to all matrices of a kind, such as
every V projection, and another to all of a sublayer. A kind's loss is shared out in the ratio of its sublayers' losses.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Literal, NamedTuple

import numpy as np

from nspeed.formats.save import QuantizedTensor
from nspeed.formats.source import Floats, Progress, matrix_shape
from nspeed.formats.weights.codes import Codes, decode
from nspeed.formats.weights.transforms import InputTransform
from nspeed.quantize import weight_types
from nspeed.quantize.calibration.graph import CalibrationGraph
from nspeed.quantize.calibration.hessian import text_variety, token_factors
from nspeed.quantize.calibration.input_groups import InputGroup, row_runs
from nspeed.quantize.calibration.session import Session
from nspeed.quantize.calibration.store import Store
from nspeed.quantize.rtn import round_to_nearest

# The errors are those of 3 bits, which stand out from the rounding of activations. 8 bits hold them almost exactly.
_COARSE, NOISY = weight_types.integers(3, 128), weight_types.integers(8, 128)
_MAIN_DIRECTIONS, _OUTLIER_TOKENS = 16, 8
_CHUNK_VALUES = 1 << 18
# A bit more cuts a matrix's loss to a quarter, so a measurement that is off by a third costs little.
_WINDOWS, _WINDOW_TOKENS = 4, 80
_MOST_SUBLAYERS = 64  # Each probe runs the rest of the model, so their cost would grow with the square of the depth.
_OPENING_TOKENS = 2
_FEWEST_TOKENS = 8
_LEAST_LOSS = 1e-12


class Probe(NamedTuple):
    """One run of the model in which the matrices `names` are noisy, in the nodes from `start` to `stop`."""

    scope: Literal["sublayer", "table", "kind"]
    names: tuple[str, ...]
    start: int
    stop: int


class ProbeNoise:
    """The part of 3-bit errors that error feedback would leave. `inputs` are the rows of `GroupInputs`."""

    def __init__(self, inputs: Sequence[Floats], transform: InputTransform | None) -> None:
        found = {key: _spared_directions(rows, transform) for key, rows in {id(one): one for one in inputs}.items()}
        self._spared = [found[id(rows)] for rows in inputs]

    def codes(self, tensor: QuantizedTensor) -> Iterator[Codes]:
        """The noisy tensor, in runs of rows of the format NOISY."""
        rows, columns = matrix_shape(tensor.shape)
        spared = self._spared or [np.empty((0, columns), np.float32)]
        for part, start, stop in row_runs(rows, rows // len(spared), 16 * max(1, _CHUNK_VALUES // columns // 16)):
            values = decode(tensor.format, tensor.codes(start, stop))
            rounded = decode(_COARSE, round_to_nearest(_COARSE, values))
            rounded -= (rounded - values) @ spared[part].T @ spared[part]
            yield round_to_nearest(NOISY, rounded)


def _spared_directions(inputs: Floats, transform: InputTransform | None) -> Floats:
    """Orthonormal rows that span the inputs' main directions, and the outlier tokens.

    An attention sink, which all other tokens attend to, is huge where an MLP makes it, and tiny after a norm.
    """
    if not inputs.any():
        return inputs[:0]
    clipped = inputs * token_factors(inputs)[:, None]
    rows = transform.inputs(clipped) if transform else clipped
    most = min(rows.shape) // 8  # Most of the error must stay.
    products = rows @ rows.T  # There are few tokens, so this is much faster than an SVD.
    main = np.linalg.eigh(products).eigenvectors.T[::-1][: min(_MAIN_DIRECTIONS, most)] @ rows
    sizes = np.log(products.diagonal() + np.finfo(np.float32).tiny)
    outliers = np.argsort(-np.abs(sizes - np.median(sizes)), kind="stable")[: min(_OUTLIER_TOKENS, most // 2)]
    spared: Floats = np.linalg.qr(np.concatenate([main, rows[outliers]]).T).Q.T
    return spared


def probe_windows(windows: Sequence[Sequence[int]]) -> list[list[int]]:
    """The ends of the first few that are varied enough to show what each matrix does. There may be none.

    Their starts would be mostly a chat template's preamble. Some models need the special tokens that open a text.
    """
    keep = _WINDOW_TOKENS - _OPENING_TOKENS
    shortened = ([*window[:_OPENING_TOKENS], *window[_OPENING_TOKENS:][-keep:]] for window in windows)
    return [one for one in shortened if len(set(one)) >= _FEWEST_TOKENS and text_variety([one]) > 1 / 3][:_WINDOWS]


def list_probes(graph: CalibrationGraph, groups: Sequence[InputGroup]) -> list[Probe]:
    """The probes for these groups' matrices, in the order in which they run."""
    names = {name for group in groups for name in group.names}
    # A sublayer begins where matrices read a norm. It is an attention or an MLP, or several of them in a deep model.
    starts = [group.at for group in groups if graph.nodes[graph.nodes[group.at].inputs[0]].op == "norm"]
    starts = starts[:: 1 + len(starts) // (_MOST_SUBLAYERS + 1)]
    probes: list[Probe] = []
    for start, stop in pairwise(sorted({0, *starts, groups[-1].at, len(graph.nodes)})):
        uses = dict.fromkeys(pair for node in graph.nodes[start:stop] for pair in node.weight_uses if pair[0] in names)
        probes.append(Probe("sublayer", tuple(name for name, use in uses if use.is_linear), start, stop))
        probes += [Probe("table", (name,), start, stop) for name, use in uses if not use.is_linear]
    sublayers = {probe.names: probe for probe in probes if probe.scope == "sublayer"}
    kinds: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys(chain.from_iterable(sublayers)):
        kinds[re.sub(r"\d+", "*", name)].append(name)
    for members in map(tuple, kinds.values()):
        # A kind that is a whole sublayer, such as the head, repeats that probe and so needs no run of its own.
        probes.append(sublayers.get(members, Probe("kind", members, 0, len(graph.nodes)))._replace(scope="kind"))
    return probes


def measure_sensitivity(
    session: Session, fine: Store, probes: Sequence[Probe], noise: Mapping[str, ProbeNoise], progress: Progress
) -> dict[str, float]:
    """The KL divergence that noise in each matrix of `fine` causes, where it is multiplied and looked up."""
    from scipy.special import log_softmax

    reference = log_softmax(session.runner(fine).logits(), axis=1)
    probabilities, runner = np.exp(reference), session.runner(fine)

    @functools.cache
    def loss(names: tuple[str, ...], start: int, stop: int) -> float:
        nonlocal runner
        runner = session.runner(fine) if start < runner.position else runner
        runner.advance(start)
        if not names:
            return 0.0
        with session.store() as noisy:
            for name in names:
                noisy.put(name, NOISY, noise[name].codes(fine.rounded[name]), fine.rounded[name].transform)
            probed = runner.fork({name: noisy.weights[name] for name in names})
            probed.advance(stop)
        gaps = reference - log_softmax(probed.fork(fine.weights).logits(), axis=1)
        return _robust_mean(np.einsum("ij,ij->i", probabilities, gaps))

    work = list(accumulate(len(runner.graph.nodes) - probe.start for probe in probes))
    found, of_sublayer = dict.fromkeys(noise, 0.0), dict[str, float]()
    for (scope, names, start, stop), done in zip(probes, work, strict=True):
        measured = loss(names, start, stop)
        for name in names:
            if scope == "sublayer":
                of_sublayer[name] = measured
            elif scope == "table":
                found[name] += measured
            else:
                found[name] += measured * of_sublayer[name] / sum(of_sublayer[one] for one in names)
        progress(done, work[-1])
    return found


def _robust_mean(divergences: Floats) -> float:
    """A single token can give a third of the sum, by chance. Averaging the roots keeps it from deciding."""
    return max(float(np.sqrt(divergences.clip(0)).mean()) ** 2, _LEAST_LOSS)
