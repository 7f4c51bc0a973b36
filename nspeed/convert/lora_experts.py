"""Adapters on transformers 5's fused experts (PEFT's `target_parameters`), whether or not the checkpoint fuses them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nspeed.convert.adapter import MERGE_IN_PEFT, Adapter
from nspeed.convert.layout import AnyOf, Layout, Source, Stack
from nspeed.convert.low_rank import ADVICE, check_shape
from nspeed.convert.tensors import CheckpointTensor
from nspeed.errors import CheckpointError
from nspeed.formats.source import Floats, Tensor


def merge_experts(
    adapter: Adapter,
    module: str,
    parts: dict[str, CheckpointTensor],
    layout: Layout,
    tensors: dict[str, CheckpointTensor],
    find: Callable[[str], str | None],
) -> bool:
    """Change `tensors` if `module` holds fused experts, and say whether it does. `find` gives a name in `tensors`."""
    owner = module.replace(".base_layer", "")  # PEFT wraps the module once for each parameter.
    fused = [
        (name, ways, way)
        for name, ways in layout.tensors.items()
        if isinstance(ways, AnyOf)
        for way in ways.options
        if isinstance(way, Source) and len(way.shape) == 3 and f".{owner}".endswith(f".{way.name.rpartition('.')[0]}")
    ]
    if not fused:
        return False
    if sorted(parts) != ["lora_A", "lora_B"]:
        raise CheckpointError(f"The adapter has {', '.join(sorted(parts))} for {module}. {MERGE_IN_PEFT}")
    a, b = parts["lora_A"], parts["lora_B"]
    # The adapter does not name the parameter, but no two have the same shape.
    fused = [(name, ways, way) for name, ways, way in fused if way.shape[1:] == (*b.shape[:1], *a.shape[1:])]
    if not fused:
        raise CheckpointError(f"The shapes of the adapter's {module} fit none of the experts' matrices. {ADVICE}")
    joint = fused[0][2]
    count, outputs, inputs = joint.shape
    parameter = f"{owner}.{joint.name.rpartition('.')[2]}"
    rank, scale = adapter.rank(parameter), np.float32(adapter.scale(parameter))
    check_shape(f"{module}.lora_A", a, (count * rank, inputs))
    check_shape(f"{module}.lora_B", b, (outputs, rank * count))

    def change(start: int, stop: int) -> Floats:
        """Rows of all experts in turn. A's rows are [expert, rank], and B's columns are [rank, expert]."""
        pieces = []
        for expert in range(start // outputs, (stop - 1) // outputs + 1):
            first, last = max(start - expert * outputs, 0), min(stop - expert * outputs, outputs)
            pieces.append(scale * b.rows(first, last)[:, expert::count] @ a.rows(expert * rank, (expert + 1) * rank))
        return np.concatenate(pieces)

    def add(name: str | None, shape: tuple[int, ...], first: int) -> None:
        # Binding reports a tensor that is missing or misshapen.
        if name and (base := tensors[name]).shape == shape:
            merged = Tensor.from_matrix(shape, lambda i, j: base.matrix().rows(i, j) + change(first + i, first + j))
            tensors[name] = replace(base, rows=merged.rows, matrix_rows=merged.matrix_rows)

    add(find(joint.name), joint.shape, 0)
    for name, ways, _ in fused:
        for stack in (way for way in ways.options if isinstance(way, Stack)):
            first = outputs // 2 if "ffn_up" in name else 0
            for expert, part in enumerate(stack.parts):
                add(find(part.name), part.shape, expert * outputs + first)
    return True
