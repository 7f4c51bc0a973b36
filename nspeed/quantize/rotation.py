"""Hadamard rotation with no calibration, which is how embedders and rerankers are rounded.

A few of an encoder's activations are far larger than the rest, and leave the others of their group with few steps. A
rotation spreads them over the group.
"""

from collections.abc import Mapping

from nspeed import ir
from nspeed.formats.save import QuantizedTensor, check_finite
from nspeed.formats.source import ModelSource, Tensor
from nspeed.formats.weights.codes import Codes
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import Format, Tiled
from nspeed.quantize.calibration.session import FloatModel
from nspeed.quantize.layerwise import rotation_size
from nspeed.quantize.matrices import transformed
from nspeed.quantize.recipe import Choice
from nspeed.quantize.rtn import round_to_nearest
from nspeed.quantize.scales import format_in_range


def rotating_choices(model: FloatModel, formats: Mapping[str, Format]) -> dict[str, Choice]:
    def size(name: str) -> int:
        is_rotated = isinstance(formats[name], Tiled) and model.roles[name] is ir.Role.LINEAR
        return rotation_size(model.tensors[name].shape[-1]) if is_rotated else 0

    return {name: Choice(form, hadamard=size(name)) for name, form in formats.items()}


def rotated(source: ModelSource, choices: Mapping[str, Choice], *, widen: bool, threads: int) -> ModelSource:
    """The source in which each matrix that is to be rotated has its codes, which are found as they are read."""
    transforms = {choice.hadamard: InputTransform(hadamard=choice.hadamard) for choice in choices.values()}

    def rounded(name: str, form: Tiled, transform: InputTransform) -> Tensor:
        matrix = transformed(source.tensors[name], transform)
        form = format_in_range(name, matrix, form, widen=widen, threads=threads)

        def codes(start: int, stop: int) -> Codes:
            check_finite(name, rows := matrix.rows(start, stop))
            return round_to_nearest(form, rows)

        return QuantizedTensor.of(matrix.shape, form, codes, transform)

    tensors = {
        name: rounded(name, choice.format, transforms[choice.hadamard])
        for name, choice in choices.items()
        if choice.hadamard and isinstance(choice.format, Tiled)
    }
    return ModelSource(source.metadata, {**source.tensors, **tensors})
