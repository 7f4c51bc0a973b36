"""Turns a checkpoint into a model file."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

from nspeed.errors import OptionError, when_out_of_memory
from nspeed.formats.atomic import scratch_folder
from nspeed.formats.save import float_formats, save_model
from nspeed.formats.source import Progress
from nspeed.paths import PathLike, checked_output, keep_under_default_name, model_name, write_output
from nspeed.runtime.checks import refuses_unknown_options
from nspeed.runtime.hardware import default_threads
from nspeed.spelling import choose

if TYPE_CHECKING:
    from nspeed.convert.verify import Verification

_FloatType: TypeAlias = Literal["f32", "f16", "bf16"]
_FLOAT_TYPES: tuple[_FloatType, ...] = ("f32", "f16", "bf16")


@refuses_unknown_options
@when_out_of_memory("Converting ran out of memory. Close other programs. A safetensors checkpoint needs the least.")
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
    progress: Progress | None = None,
) -> Path:
    """Convert a checkpoint, named by hub id or folder, to a GGUF file of f32, f16 or bf16, and return its path.

    `lora` is a PEFT adapter to merge into it, also a hub id or a folder. The default name is
    `<model>-<outtype>.gguf`, or `<model>-<adapter>-<outtype>.gguf`, in the current folder. If a different file has
    that name, this one gets a number.

    A checkpoint that is quantized already keeps its codes, as do the layers of a `low_precision_checkpoint`, which is a
    GPTQ state dict for `model`. They run in `compute_dtype`, and `outtype` is for the other matrices and may be int8.
    """
    from nspeed.convert import open_checkpoint
    from nspeed.importing import Import, is_imported

    choices = Import.of(outtype, compute_dtype)
    inputs = model, config_file, lora, low_precision_checkpoint
    _check_lora(lora)
    checked_output(f"{model_name(model)}-{choices.outtype or 'f32'}.gguf" if outfile is None else outfile, *inputs)
    source = open_checkpoint(
        model,
        revision=revision,
        token=token,
        config_file=config_file,
        lora=lora,
        low_precision_checkpoint=low_precision_checkpoint,
        allow_quantized=True,
    )
    if is_imported(source):
        path = checked_output(choices.file_name(source, model_name(model)) if outfile is None else outfile, *inputs)
        return write_output(path, lambda file: choices.save(source, file, progress), is_default=outfile is None)[0]
    choices.refuse_for_floats(model)
    float_type, path = _conversion_target(model, outfile, outtype, config_file, lora)
    formats = float_formats(source, float_type)
    return write_output(
        path,
        lambda file: save_model(file, source, formats, threads=default_threads(), progress=progress),
        is_default=outfile is None,
    )[0]


def convert_and_verify(
    model: PathLike,
    outfile: PathLike | None,
    *,
    outtype: str | None,
    revision: str | None,
    token: str | None,
    config_file: PathLike | None,
    lora: PathLike | None,
    progress: Progress | None,
) -> tuple[Path, "Verification"]:
    """Like `convert_model`, but the file takes its place only if it agrees with transformers."""
    from nspeed.convert.hub import checkpoint_folder
    from nspeed.convert.reference import require_reference
    from nspeed.convert.verify import verify

    _, path = _conversion_target(model, outfile, outtype, config_file, lora)
    checkpoint = checkpoint_folder(model, revision=revision, token=token, config_file=config_file)
    require_reference(checkpoint, config_file, with_adapter=lora is not None)
    target = path if outfile is None else path.resolve()
    with scratch_folder(target.parent) as folder:
        candidate = convert_model(
            model,
            folder / path.name,
            outtype=outtype,
            revision=revision,
            token=token,
            config_file=config_file,
            lora=lora,
            progress=progress,
        )
        verification = verify(candidate, model, revision=revision, token=token, config_file=config_file, lora=lora)
        if verification.ok and outfile is None:
            path = keep_under_default_name(candidate, path)
        elif verification.ok:
            candidate.replace(target)
    return path, verification


def _check_lora(lora: PathLike | None) -> None:
    if lora is not None and (not isinstance(lora, str | os.PathLike) or lora == ""):
        raise OptionError(f"lora must be a folder or a hub id, not {lora!r:.60}.")


def _conversion_target(
    model: PathLike, outfile: PathLike | None, outtype: str | None, config_file: PathLike | None, lora: PathLike | None
) -> tuple[_FloatType, Path]:
    float_type = choose("outtype", "f32" if outtype is None else outtype, _FLOAT_TYPES)
    _check_lora(lora)
    names = [model_name(model)] if lora is None else [model_name(model), model_name(lora)]
    default = f"{'-'.join(names)}-{float_type}.gguf"
    return float_type, checked_output(default if outfile is None else outfile, model, config_file, lora)
