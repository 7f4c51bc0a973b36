"""Turns a checkpoint into a model file. One that was quantized already keeps its codes."""

import logging
import math
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from nspeed.api.naming import Checkpoint, identify
from nspeed.convert.quantized.keep_codes import METHOD_KEY, origins
from nspeed.convert.tensors import CheckpointTensor, Rearranged
from nspeed.errors import CheckpointError, OptionError
from nspeed.formats.gguf.metadata import get_str
from nspeed.formats.retrieval import SETTINGS_KEY
from nspeed.formats.save import QuantizedTensor, float_formats, matrix_roles, save_model
from nspeed.formats.source import ModelSource, Progress, Tensor
from nspeed.formats.weights.codes import Codes
from nspeed.formats.weights.format_metadata import EXACT_KEY
from nspeed.formats.weights.weight_format import PER_CHANNEL, Compute, Format, Plain, numpy_type
from nspeed.paths import PathLike, checked_output, keep_under_default_name, merged_name, model_name, write_output
from nspeed.quantize import weight_types
from nspeed.quantize.rtn import save_rounded
from nspeed.utils.files import scratch_folder
from nspeed.utils.hub import one_lookup
from nspeed.utils.system import default_threads
from nspeed.utils.validation import choose, refuses_unknown_options, when_out_of_memory

if TYPE_CHECKING:
    from nspeed.convert.verify import Verification

log = logging.getLogger("nspeed")

_FLOATS = {"f32": Plain("f32"), "f16": Plain("f16"), "bf16": Plain("bf16")}
_COMPUTES: dict[str, Compute] = {name: name for name in get_args(Compute)}
_INT8_MAX = 127


@refuses_unknown_options
@when_out_of_memory("Converting ran out of memory. Close other programs. A safetensors checkpoint needs the least.")
@one_lookup()
def convert_model(
    model: PathLike,
    outfile: PathLike | None = None,
    *,
    outtype: str | None = None,
    revision: str | None = None,
    token: str | None = None,
    config_file: PathLike | None = None,
    lora: PathLike | None = None,
    low_precision_checkpoint: PathLike | None = None,
    compute_dtype: str = "auto",
    like: str | None = None,
    text_only: bool = False,
    pooling: str | None = None,
    progress: Progress | None = None,
) -> Path:
    """Convert a checkpoint, named by hub id or folder, to a GGUF file of f32, f16 or bf16, and return its path.

    `lora` is a PEFT adapter to merge into it, also a hub id or a folder. `model` may be the adapter itself, if that
    names its base. The default name is
    `<model>-<outtype>.gguf`, or `<model>-<adapter>-<outtype>.gguf`, in the current folder. If a different file has
    that name, this one gets a number.

    A checkpoint that is quantized already keeps its codes, as do the layers of a `low_precision_checkpoint`, which is a
    GPTQ state dict for `model`. They run in `compute_dtype`, and `outtype` is for the other matrices and may be int8.

    `like` is a supported model type to try the checkpoint as. The file is written only if it then matches transformers.
    `text_only` leaves out the vision tower, for llama.cpp, which takes that from an mmproj file.
    `pooling`, such as "mean", "cls" or "last", makes an embedder of a checkpoint that does not say how it pools.
    """
    from nspeed.convert import open_checkpoint
    from nspeed.convert.llama_cpp_differences import report_differences

    compute = _COMPUTES.get(choose("compute_dtype", compute_dtype, ("auto", *_COMPUTES)))
    if like is not None:
        if compute or low_precision_checkpoint is not None:
            raise OptionError(
                "like is for unquantized models, so it takes no low_precision_checkpoint or compute_dtype."
            )
        origin = {"revision": revision, "token": token, "config_file": config_file, "lora": lora, "like": like}
        path, verification = convert_and_verify(
            model, outfile, outtype=outtype, text_only=text_only, pooling=pooling, progress=progress, **origin
        )
        if not verification.ok:
            raise CheckpointError(
                f"As {like}, {model} does not match transformers, so {path} was not written: {verification.failures()}."
            )
        return path
    outtype = None if outtype is None else choose("outtype", outtype, (*_FLOATS, "int8"))
    model, revision, lora, outtype = _to_convert(model, revision, token, lora, outtype)
    path = _output_path(model, outfile, outtype or "f32", lora, config_file, low_precision_checkpoint)
    source = open_checkpoint(
        model,
        revision=revision,
        token=token,
        config_file=config_file,
        lora=lora,
        low_precision_checkpoint=low_precision_checkpoint,
        allow_quantized=True,
        text_only=text_only,
        pooling=pooling,
    )
    if METHOD_KEY in source.metadata:
        if outfile is None:
            name = _imported_name(source, model_name(model), outtype, compute)
            path = checked_output(name, model, config_file, low_precision_checkpoint)
        save = partial(_save_imported, source=source, outtype=outtype, compute=compute, progress=progress)
    elif outtype == "int8" or compute:
        option = "compute_dtype" if compute else "outtype int8"
        raise OptionError(
            f"{option} is for a checkpoint that is quantized already, and {model} is not. Use ns-quantize."
        )
    else:
        save = partial(_save_floats, source=source, outtype=outtype or "f32", progress=progress)
    path = write_output(path, save, is_default=outfile is None)[0]
    if METHOD_KEY not in source.metadata:
        report_differences(source)
    return path


@one_lookup()
def convert_and_verify(
    model: PathLike,
    outfile: PathLike | None,
    *,
    outtype: str | None,
    progress: Progress | None,
    text_only: bool = False,
    pooling: str | None = None,
    **origin: Any,
) -> tuple[Path, "Verification"]:
    """Like `convert_model`, but the file takes its place only if it agrees with transformers.

    `origin` has that function's `revision`, `token`, `config_file`, `lora` and `like`.
    """
    from nspeed.convert import open_checkpoint
    from nspeed.convert.hub import checkpoint_folder
    from nspeed.convert.llama_cpp_differences import report_differences
    from nspeed.convert.nearest import check_family
    from nspeed.convert.retrieval.pipeline import transformer_folder
    from nspeed.convert.verify import require_reference, verify
    from nspeed.convert.verify_pooled import require_library, verify_pooled

    outtype = None if outtype is None else choose("outtype", outtype, _FLOATS)
    config_file, like = origin["config_file"], origin["like"]
    if like is not None:
        check_family(like)
    model, revision, lora, outtype = _to_convert(model, origin["revision"], origin["token"], origin["lora"], outtype)
    outtype, origin = outtype or "f32", origin | {"revision": revision, "lora": lora}
    path = _output_path(model, outfile, outtype, lora, config_file)
    checkpoint = checkpoint_folder(
        model, revision=origin["revision"], token=origin["token"], config_file=config_file, like=like
    )
    require_reference(transformer_folder(checkpoint), config_file, with_adapter=lora is not None, like=like)
    source = open_checkpoint(model, text_only=text_only, pooling=pooling, **origin)
    if is_pooled := SETTINGS_KEY in source.metadata:
        require_library(config_file, lora)
    target = path if outfile is None else path.resolve()
    with scratch_folder(target.parent) as folder:
        candidate = folder / path.name
        # The rounding of a narrow type could hide a small difference between two families.
        checked = "f32" if like else outtype
        _save_floats(candidate, source, checked, progress)
        verification = (
            verify_pooled(candidate, checkpoint, pooling) if is_pooled else verify(candidate, model, **origin)
        )
        if verification.ok and checked != outtype:
            candidate.unlink()
            _save_floats(candidate, source, outtype, None)
        if verification.ok and outfile is None:
            path = keep_under_default_name(candidate, path)
        elif verification.ok:
            candidate.replace(target)
    if verification.ok:
        report_differences(source)
    return path, verification


def _to_convert(
    model: PathLike, revision: str | None, token: str | None, lora: PathLike | None, outtype: str | None
) -> tuple[PathLike, str | None, PathLike | None, str | None]:
    """The model, revision, adapter and type, with what the model's name says of them."""
    found = identify(model, revision, token, lora)
    if not isinstance(found, Checkpoint):
        raise CheckpointError(f"{model} names a ready GGUF file, which needs no converting. `nspeed pull` fetches it.")
    tag = "f16" if found.tag == "fp16" else found.tag
    if tag not in (None, *_FLOATS):
        raise OptionError(f"Converting writes f32, f16 or bf16. For {tag}, use ns-quantize {model}.")
    if tag and outtype not in (None, tag):
        raise OptionError(f"{model} names its type already. Leave outtype out.")
    return found.model, found.revision, found.lora, tag or outtype


def save_exact(path: Path, source: ModelSource, progress: Progress | None) -> None:
    """Write each matrix in the narrowest type that changes none of its weights."""
    if METHOD_KEY in source.metadata:
        _save_imported(path, source, None, None, progress)
        return
    formats = {name: _exact_format(source.tensors[name].matrix()) for name in matrix_roles(source)}
    marked = ModelSource({**source.metadata, EXACT_KEY: True}, source.tensors)
    save_model(path, marked, formats, threads=default_threads(), progress=progress)


def _exact_format(matrix: Tensor) -> Format:
    """The values decide, not the checkpoint's type: an adapter or a family's mapping may have changed them."""
    for form in (_FLOATS["bf16"], _FLOATS["f16"]):
        blocks = (matrix.rows(*block) for block in matrix.blocks())
        with np.errstate(over="ignore"):
            if all(np.array_equal(rows.astype(numpy_type(form.number)).astype(np.float32), rows) for rows in blocks):
                return form
    return _FLOATS["f32"]


def _save_floats(path: Path, source: ModelSource, outtype: str, progress: Progress | None) -> None:
    formats = float_formats(source, choose("outtype", outtype, ("f32", "f16", "bf16")))
    save_model(path, source, formats, threads=default_threads(), progress=progress)


def _output_path(
    model: PathLike, outfile: PathLike | None, outtype: str, lora: PathLike | None, *inputs: PathLike | None
) -> Path:
    return checked_output(
        f"{merged_name(model, lora)}-{outtype}.gguf" if outfile is None else outfile, model, lora, *inputs
    )


def _imported_name(source: ModelSource, model: str, outtype: str | None, compute: Compute | None) -> str:
    """The default name for a quantized checkpoint: the method, the format of most weights, and what the user chose."""
    method, counts = get_str(source.metadata, METHOD_KEY), Counter[str]()
    for tensor in source.tensors.values():
        if isinstance(tensor, QuantizedTensor):
            form = tensor.format
            group = "pc" if form.group == PER_CHANNEL else f"g{form.group}"
            counts[f"{form.name}-{group}"] += math.prod(tensor.shape)
    words = [model] if method in model.lower() else [model, method]
    words.append(counts.most_common(1)[0][0] if counts else "decoded")
    words += (f"{word}_{value}" for word, value in (("rest", outtype), ("compute", compute)) if value)
    return "-".join(words) + ".gguf"


def _save_imported(
    path: Path, source: ModelSource, outtype: str | None, compute: Compute | None, progress: Progress | None
) -> None:
    """Write a quantized checkpoint. `outtype` is for its float matrices, and None changes no weight."""
    tensors = dict(source.tensors)
    formats: dict[str, Format] = {}
    for name in matrix_roles(source):
        if isinstance(tensor := tensors[name], QuantizedTensor):
            tensors[name] = _computed_in(tensor, compute)
        else:
            formats[name] = _unquantized_format(tensor, outtype, compute)
    source = ModelSource(source.metadata, tensors)
    save_rounded(path, source, formats, threads=default_threads(), progress=progress)
    kept = [tensor.format for tensor in tensors.values() if isinstance(tensor, QuantizedTensor)]
    log.info("The codes of %d matrices are kept as they are.", len(kept))
    if compute is None and any(form.map == "table" and form.compute != "int8" for form in kept):
        log.info("They run in floats. --compute_dtype int8 is faster, and rounds their table of values to bytes.")
    if outtype is None and formats:
        types = " and ".join(sorted({form.label for form in formats.values()}))
        log.info("The other matrices stay %s. --outtype int8 makes the file smaller and faster.", types)


def _unquantized_format(tensor: Tensor, outtype: str | None, compute: Compute | None) -> Format:
    if outtype == "int8":
        return weight_types.describe("int8", weight_types.VOCABULARY_GROUP, False, "f16", compute or "int8")
    if outtype:
        return _FLOATS[outtype]
    if isinstance(tensor, Rearranged) and not tensor.keeps_rows:  # Its values may have been computed.
        return _FLOATS["f32"]
    types = {one.dtype.lower() if isinstance(one, CheckpointTensor) else "f32" for one in origins(tensor)}
    return _FLOATS.get(types.pop() if len(types) == 1 else "f32", _FLOATS["f32"])


def _computed_in(tensor: QuantizedTensor, compute: Compute | None) -> QuantizedTensor:
    if compute is None:
        return tensor
    form = replace(tensor.format, compute=compute)
    if compute != "int8" or form.map == "linear" or tensor.format.compute == "int8":
        return replace(tensor, format=form)
    if form.map != "table":
        raise OptionError(f"compute_dtype int8 cannot hold {form.name} weights. Use bf16, fp16 or fp32.")
    step = np.float32(max(map(abs, form.table)) / _INT8_MAX or 1)

    def codes(start: int, stop: int) -> Codes:
        parts = tensor.codes(start, stop)
        return replace(parts, scales=parts.scales * step)

    table = tuple(float(round(value / step)) for value in form.table)
    return QuantizedTensor.of(tensor.shape, replace(form, table=table), codes, tensor.transform)
