"""Turns a checkpoint into a model file. One that was quantized already keeps its codes."""

import math
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from nspeed.api.naming import Checkpoint, identify
from nspeed.api.saving import FLOATS, save_floats, save_imported
from nspeed.convert.quantized.keep_codes import METHOD_KEY
from nspeed.errors import CheckpointError, OptionError
from nspeed.formats.gguf.metadata import get_str
from nspeed.formats.retrieval import SETTINGS_KEY
from nspeed.formats.save import QuantizedTensor
from nspeed.formats.source import ModelSource, Progress
from nspeed.formats.weights.weight_format import PER_CHANNEL, Compute
from nspeed.paths import PathLike, checked_output, keep_under_default_name, merged_name, model_name, write_output
from nspeed.utils.files import scratch_folder, write_errors
from nspeed.utils.hub import one_lookup
from nspeed.utils.platform import filesystem
from nspeed.utils.platform.shell import quoted
from nspeed.utils.system import thread_count
from nspeed.utils.validation import choose, refuses_unknown_options, when_out_of_memory

if TYPE_CHECKING:
    from nspeed.convert.verification.verify import Verification

_COMPUTES: dict[str, Compute] = {name: name for name in get_args(Compute)}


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
    threads: int | None = None,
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
    from nspeed.convert.llama_cpp.differences import report_differences

    threads = thread_count(threads)
    compute = _COMPUTES.get(choose("compute_dtype", compute_dtype, ("auto", *_COMPUTES)))
    if like is not None:
        if compute or low_precision_checkpoint is not None:
            raise OptionError(
                "like is for unquantized models, so it takes no low_precision_checkpoint or compute_dtype."
            )
        origin = {"revision": revision, "token": token, "config_file": config_file, "lora": lora, "like": like}
        path, verification = convert_and_verify(
            model,
            outfile,
            outtype=outtype,
            text_only=text_only,
            pooling=pooling,
            threads=threads,
            progress=progress,
            **origin,
        )
        if not verification.ok:
            raise CheckpointError(
                f"As {like}, {model} does not match transformers, so {path} was not written: {verification.failures()}."
            )
        return path
    outtype = None if outtype is None else choose("outtype", outtype, (*FLOATS, "int8"))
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
        save = partial(
            save_imported, source=source, outtype=outtype, compute=compute, threads=threads, progress=progress
        )
    elif outtype == "int8" or compute:
        option = "compute_dtype" if compute else "outtype int8"
        raise OptionError(
            f"{option} is for a checkpoint that is quantized already, and {model} is not. Use ns-quantize."
        )
    else:
        save = partial(save_floats, source=source, outtype=outtype or "f32", threads=threads, progress=progress)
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
    threads: int | None = None,
    **origin: Any,
) -> tuple[Path, "Verification"]:
    """Like `convert_model`, but the file takes its place only if it agrees with transformers.

    `origin` has that function's `revision`, `token`, `config_file`, `lora` and `like`.
    """
    from nspeed.convert import open_checkpoint
    from nspeed.convert.hub import checkpoint_folder
    from nspeed.convert.llama_cpp.differences import report_differences
    from nspeed.convert.nearest import check_family
    from nspeed.convert.retrieval.pipeline import transformer_folder
    from nspeed.convert.verification.pooled import require_library, verify_pooled
    from nspeed.convert.verification.verify import require_reference, verify

    outtype = None if outtype is None else choose("outtype", outtype, FLOATS)
    threads = thread_count(threads)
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
        save_floats(candidate, source, checked, threads, progress)
        verification = (
            verify_pooled(candidate, checkpoint, pooling, threads)
            if is_pooled
            else verify(candidate, model, threads=threads, **origin)
        )
        if verification.ok and checked != outtype:
            with suppress(filesystem.InUseError):  # It is replaced anyway, and this only frees its room sooner.
                filesystem.remove(candidate)
            save_floats(candidate, source, outtype, threads, None)
        if verification.ok and outfile is None:
            path = keep_under_default_name(candidate, path)
        elif verification.ok:
            with write_errors(path):
                filesystem.replace(candidate, target)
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
    if tag not in (None, *FLOATS):
        raise OptionError(f"Converting writes f32, f16 or bf16. For {tag}, use ns-quantize {quoted(model)}.")
    if tag and outtype not in (None, tag):
        raise OptionError(f"{model} names its type already. Leave outtype out.")
    return found.model, found.revision, found.lora, tag or outtype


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
