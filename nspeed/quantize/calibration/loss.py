"""Measures what a quantized model has lost, on text that calibration did not see."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nspeed.formats.quality import Quality
from nspeed.formats.weights.weight_format import Format, Plain
from nspeed.quantize.calibration import work
from nspeed.quantize.calibration.comparison import compare
from nspeed.quantize.calibration.floats import FloatWeight
from nspeed.quantize.calibration.session import FloatModel, Session
from nspeed.quantize.calibration.store import Store

_log = logging.getLogger("nspeed")


def expected_work(model: FloatModel) -> float:
    products = work.products(model.calibration_graph.nodes, model.tensors)
    return (1 + work.QUANTIZED) * sum(map(len, _readable_windows(model))) * products


def measure(session: Session, store: Store, formats: Mapping[str, Format]) -> Quality | None:
    if not (windows := _readable_windows(session.model)):
        _log.warning("This model cannot read the held-out text, so what it lost is not measured.")
        return None
    plain = {
        name: FloatWeight.of(name, store.tensors[name], form)
        for name, form in formats.items()
        if isinstance(form, Plain)
    }
    floats = {name: FloatWeight.of(name, tensor) for name, tensor in session.model.tensors.items()}
    runner = replace(session, windows=windows).runner(store)
    with np.errstate(all="ignore"):
        kl, agreement, tokens = compare(runner.fork(floats), runner.fork(plain))
    if not math.isfinite(kl):
        _log.warning("The logits on the held-out text are not finite, so what the model lost is not measured.")
        return None
    return Quality(session.options.method, kl, agreement, tokens)


def _readable_windows(model: FloatModel) -> list[list[int]]:
    return [one for one in model.held_out if len(one) > 1 and max(one) < model.calibration_graph.vocab_size]
