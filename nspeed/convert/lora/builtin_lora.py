"""LoRA adapters that belong to a model, one for each medium. They stay unmerged, since text uses none of them."""

import logging
from dataclasses import replace
from pathlib import Path

from nspeed.convert.hparams import Weights
from nspeed.convert.lora.adapter import ADAPTER_CONFIG, read_adapter
from nspeed.convert.tensor_map import AnyOf, Source, TensorMap
from nspeed.convert.tensors import Arrangement, map_rows
from nspeed.errors import CheckpointError
from nspeed.ir import Entry, Node

log = logging.getLogger("nspeed")


def _names(medium: str, matrix: str) -> tuple[str, str]:
    start = f"lora.{medium}.{matrix.removesuffix('.weight')}"
    return f"{start}_a.weight", f"{start}_b.weight"


def _times(scale: float) -> Arrangement:
    return map_rows(lambda rows: rows * scale)


def _block_matrices(tensor_map: TensorMap) -> dict[str, Source]:
    return {
        name: source
        for name, source in tensor_map.tensors.items()
        if name.startswith("blk.") and isinstance(source, Source) and len(source.shape) == 2
    }


def map_inner_adapters(tensor_map: TensorMap, adapters: dict[str, tuple[str, int, float]]) -> None:
    """Map adapters that the checkpoint holds among its own tensors. Each medium has a name, a rank and an alpha."""
    for matrix, source in _block_matrices(tensor_map).items():
        module, (outputs, inputs) = source.name.removesuffix(".weight"), source.shape
        tensor_map.tensors[matrix] = AnyOf((replace(source, name=f"{module}.base_layer.weight"), source))
        for medium, (name, rank, alpha) in adapters.items():
            a, b = _names(medium, matrix)
            tensor_map.tensors[a] = Source(f"{module}.lora_A.{name}.weight", (rank, inputs))
            tensor_map.tensors[b] = Source(f"{module}.lora_B.{name}.weight", (outputs, rank), _times(alpha / rank))


def add_adapter_folders(tensor_map: TensorMap, checkpoint: Path) -> None:
    """Add the tensors of the map's `adapter_folders`."""
    matrices = {source.name: (name, source.shape) for name, source in _block_matrices(tensor_map).items()}
    for medium, name in tensor_map.adapter_folders.items():
        if not (checkpoint / name / ADAPTER_CONFIG).exists():
            log.warning("The checkpoint has no adapter in %s/, so prompts with %s run without one.", name, medium)
            continue
        adapter = read_adapter(checkpoint / name)
        for module, parts in adapter.modules.items():
            rank = adapter.rank(module)
            matrix, shape = matrices.get(f"{module.removeprefix(tensor_map.base_prefix)}.weight", ("", (0, 0)))
            shapes = {role: tensor.shape for role, tensor in parts.items()}
            if not matrix or shapes != {"lora_A": (rank, shape[1]), "lora_B": (shape[0], rank)}:
                raise CheckpointError(
                    f"The adapter in {adapter.folder} has no plain LoRA of rank {rank} for {module}, or that is no "
                    "matrix of the text model's blocks. Check that it belongs to this checkpoint."
                )
            a, b = _names(medium, matrix)
            tensor_map[a], tensor_map[b] = parts["lora_A"], _times(adapter.scale(module))(parts["lora_B"])


def has_adapter(tensor_map: TensorMap | Weights, medium: str) -> bool:
    return any(name.startswith(f"lora.{medium}.") for name in tensor_map.tensors)


def adapted(decoder: Entry, weights: Weights, medium: str) -> Entry:
    """The decoder with B(A(x)) added to each product that the medium's adapter has matrices for."""
    nodes: list[Node] = []
    moved: list[int] = []
    for node in decoder.nodes:
        inputs, at = tuple(moved[source] for source in node.inputs), len(nodes)
        nodes.append(replace(node, inputs=inputs))
        a, b = _names(medium, node.weights.get("weight", ""))
        if node.op == "linear" and a in weights.tensors:
            low_rank = Node("linear", inputs, {"weight": a}), Node("linear", (at + 1,), {"weight": b})
            nodes += [*low_rank, Node("add", (at, at + 2))]
        moved.append(len(nodes) - 1)
    return Entry(tuple(nodes), {name: moved[output] for name, output in decoder.outputs.items()})
