"""Encodes a model's tensors in blocks of rows, on several threads, and writes them as a model file."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nspeed import ir
from nspeed.errors import ModelFileError
from nspeed.formats.gguf.metadata import get_str
from nspeed.formats.gguf.writer import Chunks, StoredTensor, gguf_bytes, write_gguf
from nspeed.formats.source import Bytes, Floats, MetadataValue, ModelSource, Progress, Tensor
from nspeed.formats.weights import codes as tiles
from nspeed.formats.weights import format_metadata
from nspeed.formats.weights.codes import PANEL_ROWS, Codes, decode
from nspeed.formats.weights.ggml_blocks import BLOCK_LAYOUTS, from_codes, is_ggml_block
from nspeed.formats.weights.stored import MAX_IO_THREADS, stored_as
from nspeed.formats.weights.transforms import InputTransform, TransformTensors
from nspeed.formats.weights.weight_format import Format, InputRange, Plain, Tiled, numpy_type

Encoder: TypeAlias = Callable[[str, Format, Floats], NDArray[Any]]  # (tensor name, format, rows) -> their bytes

_FILE_TYPE_KEY = "general.file_type"
_FILE_TYPES = {"f32": 0, "f16": 1, "bf16": 32}
_BLOCK_VERSION_KEY = "general.quantization_version"
_BLOCK_VERSION = 2
# f16 has fewer bits for a smaller number than bf16 has.
_SMALLEST_F16 = 2.0**-17


@dataclass(frozen=True, kw_only=True)
class QuantizedTensor(Tensor):
    """A tensor that has its codes already. `rows` gives the floats that they stand for, with its transform undone.

    `codes` takes a run of the rows of `matrix()`, and must be safe to call from several threads.
    """

    format: Tiled
    codes: Callable[[int, int], Codes]
    transform: InputTransform | None = None
    input_range: InputRange | None = None  # Of the transformed input, for static activation scales.
    panels: Callable[[int, int], Bytes] | None = None  # The same rows in tiles, if they are packed already.

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        format: Tiled,
        codes: Callable[[int, int], Codes],
        transform: InputTransform | None = None,
        *,
        input_range: InputRange | None = None,
    ) -> Self:
        def rows(start: int, stop: int) -> Floats:
            stored = decode(format, codes(start, stop))
            return transform.restore(stored) if transform else stored

        floats = vars(Tensor.from_matrix(shape, rows))
        return cls(**floats, format=format, codes=codes, transform=transform, input_range=input_range)


def matrix_roles(source: ModelSource) -> dict[str, ir.Role]:
    """The source's large matrices, after checking its graph."""
    graph = ir.from_json(get_str(source.metadata, ir.GRAPH_KEY))
    for entry in graph.entries.values():
        ir.infer_widths(entry, {name: tensor.shape for name, tensor in source.tensors.items()})
    return ir.matrix_roles(graph)


def float_formats(source: ModelSource, number: Literal["f32", "f16", "bf16"]) -> dict[str, Format]:
    return dict.fromkeys(matrix_roles(source), Plain(number))


def encode_plain(name: str, form: Format, rows: Floats) -> NDArray[Any]:
    assert isinstance(form, Plain)
    if form.number == "f32":
        return rows
    with np.errstate(over="ignore"):
        narrow = rows.astype(numpy_type(form.number))
    if not np.isfinite(np.abs(rows).max().astype(narrow.dtype)):
        wider = "bf16 or f32" if form.number == "f16" else "f32"
        raise ModelFileError(
            f"{name} holds {np.abs(rows).max():.6g}, which is too large for {form.number}. Use {wider}."
        )
    return narrow


def _check_no_underflow(name: str, matrix: Tensor) -> None:
    """Refuse f16 for a matrix that has only tiny weights. An ordinary one is cleared by its first block."""
    is_exact = True
    for start, stop in matrix.blocks():
        rows = matrix.rows(start, stop)
        if not np.abs(rows).max() < _SMALLEST_F16:
            return
        is_exact = is_exact and np.array_equal(rows.astype(np.float16), rows)
    if not is_exact:
        raise ModelFileError(
            f"All weights of {name} are below {_SMALLEST_F16:.2g}, which is too small for f16. Use bf16 or f32."
        )


def pack(form: Tiled, parts: Codes) -> Bytes:
    """Rows as the file holds them: a ggml type in its own blocks, and any other format in tiles."""
    return from_codes(form.name, parts) if is_ggml_block(form) else tiles.pack(form, parts)


def _encode_block(encode: Encoder, name: str, form: Format, tensor: Tensor, start: int, stop: int) -> NDArray[Any]:
    if isinstance(tensor, QuantizedTensor):
        if tensor.panels and not is_ggml_block(tensor.format):
            return tensor.panels(start, stop)
        parts = tensor.codes(start, stop)
        check_finite(name, *parts.as_floats())
        return pack(tensor.format, parts)
    rows = tensor.matrix().rows(start, stop)
    check_finite(name, rows)
    with np.errstate(over="ignore"):
        return encode(name, form, rows)


def check_finite(name: str, *arrays: Floats | None) -> None:
    if not all(np.isfinite(array).all() for array in arrays if array is not None):
        raise ModelFileError(f"The tensor {name} holds NaN or infinity, so the model is damaged. Fetch it again.")


def _in_order(pool: Executor, ahead: int, jobs: Iterable[Callable[[], NDArray[Any]]]) -> Iterator[NDArray[Any]]:
    pending: deque[Future[NDArray[Any]]] = deque()
    for job in jobs:
        pending.append(pool.submit(job))
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _describe(
    name: str, tensor: Tensor, form: Format, transforms: TransformTensors
) -> format_metadata.Description | None:
    """None if the tensor's GGUF type fully describes it."""
    transform = input_range = None
    if isinstance(tensor, QuantizedTensor):
        transform, input_range = transforms.add(name, tensor.shape[-1], tensor.transform), tensor.input_range
    if is_ggml_block(form):
        return format_metadata.Description(None, tensor.shape, transform) if transform else None
    if isinstance(form, Plain):
        return None if form.compute == "f32" else format_metadata.Description(form, tensor.shape)
    try:
        input_range = format_metadata.checked_range(input_range) if form.is_static else None
    except (TypeError, ValueError):
        raise ModelFileError(f"{name} has static activation scales, but no finite range of inputs.") from None
    return format_metadata.Description(form, tensor.shape, transform, input_range)


def _metadata(
    source: ModelSource, formats: Mapping[str, Format], file_type: int | None, transforms: TransformTensors
) -> dict[str, MetadataValue]:
    metadata = {key: value for key, value in source.metadata.items() if key not in (_FILE_TYPE_KEY, _BLOCK_VERSION_KEY)}
    described = {
        name: description
        for name, form in formats.items()
        if (description := _describe(name, source.tensors[name], form, transforms))
    }
    if described:
        metadata[format_metadata.WEIGHTS_KEY] = format_metadata.to_json(described)
    labels = {form.label for form in formats.values()}
    if len(labels) == 1 and (label := labels.pop()) in _FILE_TYPES:
        file_type = _FILE_TYPES[label]
    if file_type is not None:
        metadata[_FILE_TYPE_KEY] = file_type
    if any(map(is_ggml_block, formats.values())):
        metadata[_BLOCK_VERSION_KEY] = _BLOCK_VERSION
    return metadata


def with_kept(source: ModelSource, formats: Mapping[str, Format]) -> dict[str, Format]:
    """`formats`, except that a tensor that is quantized already keeps its own."""
    kept = {name: tensor.format for name, tensor in source.tensors.items() if isinstance(tensor, QuantizedTensor)}
    return {**formats, **kept}


def _stored(name: str, form: Format, shape: tuple[int, ...], chunks: Chunks) -> StoredTensor:
    ggml_type, shape = (BLOCK_LAYOUTS[form.name].kind.id, shape) if is_ggml_block(form) else stored_as(form, shape)
    return StoredTensor(name, shape, ggml_type, chunks)


def file_bytes(source: ModelSource, formats: Mapping[str, Format]) -> int:
    """The size of the file that `save_model` would write. No weight is read."""
    formats, transforms = with_kept(source, formats), TransformTensors()
    metadata = _metadata(source, formats, None, transforms)
    stored = [_stored(name, formats.get(name, Plain("f32")), one.shape, tuple) for name, one in source.tensors.items()]
    return gguf_bytes(metadata, [*stored, *transforms.tensors()])


def save_model(
    path: str | os.PathLike[str],
    source: ModelSource,
    formats: Mapping[str, Format],
    *,
    encode: Encoder = encode_plain,
    file_type: int | None = None,
    threads: int = 1,
    progress: Progress | None = None,
) -> None:
    """Write `path`, or leave it as it was. A tensor that `formats` does not name stays f32.

    A `QuantizedTensor` keeps its format and codes. `file_type` is llama.cpp's number for a choice of ggml block types.
    """
    threads = min(threads, MAX_IO_THREADS)
    formats, transforms = with_kept(source, formats), TransformTensors()
    metadata = _metadata(source, formats, file_type, transforms)
    forms = {name: formats.get(name, Plain("f32")) for name in source.tensors}
    for name, form in forms.items():
        if isinstance(form, Plain) and form.number == "f16":
            _check_no_underflow(name, source.tensors[name].matrix())
    jobs = {
        name: [
            partial(_encode_block, encode, name, forms[name], tensor, start, stop)
            for start, stop in tensor.matrix().blocks(PANEL_ROWS)
        ]
        for name, tensor in source.tensors.items()
    }
    with ThreadPoolExecutor(threads) as pool:
        # One queue serves all tensors, since many have too few blocks to occupy every thread.
        blocks = _in_order(pool, threads + 1, chain.from_iterable(jobs.values()))
        stored = [
            _stored(name, forms[name], tensor.shape, partial(islice, blocks, len(jobs[name])))
            for name, tensor in source.tensors.items()
        ]
        write_gguf(path, metadata, [*stored, *transforms.tensors()], progress)
