"""Quantization simulated in floats, written from these rules and with none of nspeed's code.

- With `sym`, a group's extreme value takes the lowest code. The scale's sign takes it to -8 in int4, so all 16 codes
  are of use, and a step is 1/8 of the extreme, not 1/7.
- With `asym`, the codes span the group's range, widened to take in zero.
- nf4, fp4 and fp8 put the group's largest magnitude at their largest value. int8 compute rounds nf4's values to
  multiples of 1/127.
- fp8 scales have no sign and round up, so they cut off nothing. The embedding and the head get fp16 in their place.
"""

import ml_dtypes
import numpy as np
import torch

from support.models.checkpoints import reference_model

_NF4_BELOW_ZERO = [-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.09105]
_NF4_FROM_ZERO = [0, 0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.562617, 0.7229568, 1]
NF4 = np.array(_NF4_BELOW_ZERO + _NF4_FROM_ZERO, np.float32)
FLOATS = {
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "fp4": ml_dtypes.float4_e2m1fn,
}


def through(values, dtype):
    largest = float(ml_dtypes.finfo(FLOATS[dtype]).max)
    return values.clip(-largest, largest).astype(FLOATS[dtype]).astype(np.float32)


def stored_scale(scale, dtype):
    if dtype == "fp8":
        return np.exp2(np.ceil(np.log2(scale.astype(np.float64)))).astype(np.float32)
    if dtype == "fp16":  # Subnormal scales round away from zero.
        scale = np.where(abs(scale) < 2**-14, np.sign(scale) * np.ceil(abs(scale) * 2**24) / 2**24, scale)
    return through(scale, dtype)


def _simulate_group(x, dtype, alg, scale_dtype, compute):
    low, high = x.min(1, keepdims=True, initial=0), x.max(1, keepdims=True, initial=0)
    peak = np.maximum(high, -low)
    if dtype == "nf4":
        table = np.rint(127 * NF4) if compute == "int8" else NF4
        scale = stored_scale(peak / table[-1], scale_dtype)
        return table[abs((x / scale)[..., None] - table).argmin(-1)] * scale
    if dtype == "fp4":  # Its values are stored doubled, so that they are whole numbers.
        scale = 2 * stored_scale(peak / 12, scale_dtype)
        return through(x / scale, dtype) * scale
    if dtype in FLOATS:
        scale = stored_scale(peak / float(ml_dtypes.finfo(FLOATS[dtype]).max), scale_dtype)
        return through(x / scale, dtype) * scale
    half = 2 ** (int(dtype[3:]) - 1)
    if alg == "asym":
        top = 2 * half - 1
        scale = stored_scale(high / top - low / top, scale_dtype)
        zero = np.rint(-low / scale).clip(0, top)
        return np.rint(x / scale).clip(-zero, top - zero) * scale
    if scale_dtype == "fp8":
        scale = stored_scale(np.maximum(high / (half - 1), -low / half), scale_dtype)
    else:
        scale = stored_scale(np.where(high > -low, high, low) / -half, scale_dtype)
    return np.rint(x / scale).clip(-half, half - 1) * scale


def simulate(matrix, weight_dtype, group_size, alg, scale_dtype, compute_dtype):
    """The values that a matrix has once it is quantized."""
    if weight_dtype in ("fp16", "bf16"):
        return through(matrix, weight_dtype)
    groups = [matrix] if group_size == -1 else np.hsplit(matrix, range(group_size, matrix.shape[1], group_size))
    return np.hstack([_simulate_group(x, weight_dtype, alg, scale_dtype, compute_dtype) for x in groups])


@torch.no_grad()
def simulated_logits(checkpoint, token_ids, **flags):
    """transformers' logits for a Llama whose matrices went through `simulate`."""
    vocabulary = flags
    if flags["weight_dtype"] not in ("fp16", "bf16"):
        scale = "fp16" if flags["scale_dtype"] == "fp8" else flags["scale_dtype"]
        vocabulary = flags | {"weight_dtype": "int8", "group_size": 32, "alg": "sym", "scale_dtype": scale}
    model = reference_model(checkpoint)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            weight.copy_(torch.tensor(simulate(weight.numpy(), **(flags if ".layers." in name else vocabulary))))
    return model(torch.tensor([token_ids])).logits[0].numpy()
