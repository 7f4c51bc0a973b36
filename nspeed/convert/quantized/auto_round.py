"""AutoRound, which packs its integers as GPTQ or AWQ does."""

import logging
from collections.abc import Callable
from functools import partial

from nspeed.convert.config import Config
from nspeed.convert.quantized import awq, gptq
from nspeed.convert.quantized.packed import Tensors, layer_overrides, one_of, read_choices, refuse_any

logger = logging.getLogger("nspeed")

_GPTQ = {
    "auto_round:auto_gptq": gptq.Zeros.BORROWED,
    "auto_round:gptq": gptq.Zeros.BORROWED,
    "auto": gptq.Zeros.BORROWED,
    "auto_round": gptq.Zeros.PLAIN,
    "auto_round:gptqmodel": gptq.Zeros.PLAIN,
}
_AWQ = ("auto_round:auto_awq", "auto_round:awq")


def reader(settings: Config) -> Callable[[Tensors], None]:
    for one in (settings, *layer_overrides(settings)):
        one_of(one, "data_type", ("int", "int_sym", "int_asym"))
    refuse_any(settings, ("rotation_config", "spinquant_config"), "nspeed does not apply these rotations")
    if settings.count("act_bits", 16) < 16:
        logger.info("Activations are rounded in nspeed's way, not to the checkpoint's act_bits.")
    # Older releases name the packing in `backend`, followed by a GPU kernel.
    settings = settings.with_old_names(backend="packing_format")
    packing = settings.text("packing_format", "auto").replace("gptq:exllamav2", "gptq").replace("gptq:tritonv2", "gptq")
    if packing in _AWQ:
        return partial(awq.read_layers, choices=read_choices(settings, awq.BITS))
    if packing not in _GPTQ:
        settings.refuse("packing_format", f"nspeed reads only {', '.join((*_GPTQ, *_AWQ))}")
    return partial(gptq.read_layers, choices=read_choices(settings, gptq.BITS), zeros=_GPTQ[packing])
