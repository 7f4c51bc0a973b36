"""ns-quantize. nspeed/quantize/options.py declares most of its flags."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import click

from nspeed import ir
from nspeed.api.convert import convert_model
from nspeed.api.load import open_model_file
from nspeed.api.quantize import write_quantized
from nspeed.cli.common import Command, encoding_option, heading, note, progress_bar, unneeded_option
from nspeed.cli.convert import pooling_option
from nspeed.cli.flags import Flag, count_option, declared_flags, file_option, folder_option, output_option, with_flags
from nspeed.cli.model_argument import model_argument, one_model
from nspeed.errors import ModelFileError
from nspeed.formats.gguf.reader import GgufParts
from nspeed.formats.model_file import ModelFile
from nspeed.formats.quality import read_quality
from nspeed.formats.weights.weight_format import Tiled
from nspeed.paths import newest_first, split_name
from nspeed.quantize.options import DECLARED, QuantizeOptions
from nspeed.quantize.pipeline import QuantizeRequest
from nspeed.quantize.recipe import Recipe
from nspeed.utils.files import size_text

_FLAGS = declared_flags(QuantizeOptions, override={"multiple": True}, target_size={"type": str})
_FLAGS["encoding"] = encoding_option
_FLAGS_FOR_IMPORTING = {"model", "model_flag", "out_file", "compute_dtype", "low_precision_checkpoint"}
_COMMON = ("weight_dtype", "precision", "method", "target_size", "calib")


def _flags_of(*modes: str | None) -> Flag:
    return with_flags(*(_FLAGS[name] for name, one in DECLARED.items() if one.mode in modes and name not in _COMMON))


@click.command(
    "quantize",
    cls=Command,
    examples=[
        "ns-quantize HuggingFaceTB/SmolLM2-360M-Instruct -o model.gguf",
        "ns-quantize my-adapter --calib train.jsonl --precision q4_k_m",
    ],
)
@model_argument("--model_file")
@output_option("--out_file", "out_file", help="The file to write.  [default: like <model>-int4-g128.gguf]")
@with_flags(*(_FLAGS[name] for name in _COMMON))
@folder_option("--lora", help="Merge this PEFT adapter, a folder or a hub id, into the checkpoint first.")
@count_option("-t", "--threads", "--nthread", "threads", help="Threads.  [default: the physical cores]")
@heading("Format")
@_flags_of("format")
@heading("Calibration")
@_flags_of("text", "gptq")
@heading("Recipes")
@_flags_of(None)
@heading("SmoothQuant")
@_flags_of("smoothquant", "search")
@heading("The checkpoint")
@pooling_option
@file_option("--low_precision_checkpoint", help="A GPTQ state dict for MODEL, whose codes are kept as they are.")
@heading("From neural-speed")
@unneeded_option("--model_name", "a model file describes its own architecture", metavar="NAME")
def command(
    model: str | None,
    model_flag: str | None,
    out_file: str | None,
    threads: int | None,
    lora: str | None,
    pooling: str | None,
    **options: Any,
) -> None:
    """Quantize a model's weights.

    MODEL is an unquantized GGUF file, or the hub id or folder of a checkpoint or an adapter. The default is the newest
    unquantized .gguf in the current folder. Below 8 bits it calibrates, which takes minutes; --method rtn rounds at
    once.
    """
    source = one_model(model, model_flag)
    if (state_dict := options.pop("low_precision_checkpoint")) is not None:
        return _import(source, state_dict, out_file, options["compute_dtype"])
    if source is None or split_name(source).tag is None:
        QuantizeRequest.of(options)  # A bad flag is reported before any model is looked at.
    if source is None and lora is not None:
        source, lora = lora, None
    if source is None:
        source = str(_newest_unquantized())
        note(f"Using {source}, the newest unquantized model in this folder.")

    with progress_bar("Quantizing") as progress:
        path, recipe = write_quantized(
            source, out_file, options, threads=threads, lora=lora, pooling=pooling, progress=progress
        )

    with ModelFile(path) as file:
        count = sum(math.prod(weight.shape) for weight in file.weights.values())
        bits = 8 * sum(weight.nbytes for weight in file.weights.values()) / count
        contents = f"{_type_shares(file)}, {_rounding(recipe)}"
        quality = read_quality(file.metadata)
    before = f"{size_text(4 * count)} at f32"
    if Path(source).is_file():
        with GgufParts(source) as parts:
            before = size_text(parts.nbytes)
    method = f"--method {recipe.options.method}" if options["recipe"] is None else options["recipe"]
    print(f"Wrote {path}: {before} -> {size_text(path.stat().st_size)}, {bits:.2f} bits per weight")
    print(f"It holds {contents} ({method})")
    if quality:
        print(f"Against the original: {quality}")


def _import(model: str | None, state_dict: str, out_file: str | None, compute_dtype: str | None) -> None:
    context = click.get_current_context()
    for name in context.params.keys() - _FLAGS_FOR_IMPORTING:
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(
                f"--{name} does not apply to --low_precision_checkpoint, which is quantized already."
            )
    if model is None:
        raise click.UsageError("Name the hub id or folder that --low_precision_checkpoint was made from.")
    with progress_bar("Importing") as progress:
        path = convert_model(
            model,
            out_file,
            outtype="int8",
            low_precision_checkpoint=state_dict,
            compute_dtype="auto" if compute_dtype is None else compute_dtype,
            progress=progress,
        )
    print(f"Wrote {path} ({size_text(path.stat().st_size)})")


def _type_shares(file: ModelFile) -> str:
    """Of the matrices' weights, as in "79% int4, 21% int8"."""
    counts = Counter[str]()
    for name in ir.matrix_roles(file.graph):
        form = file.weights[name].format
        counts[form.name if isinstance(form, Tiled) else form.label] += math.prod(file.weights[name].shape)
    shares = ((count / counts.total(), name) for name, count in counts.most_common())
    return ", ".join(f"{share:.0%} {name}" if share >= 0.01 else f"<1% {name}" for share, name in shares)


def _rounding(recipe: Recipe) -> str:
    choices = recipe.choices.values()
    steps = {
        "input transforms": any(one.has_transform for one in choices),
        "error feedback": any(one.error_feedback for one in choices),
        "smoothed inputs": any(one.alpha is not None for one in choices),
        "static activation scales": any(one.is_static for one in choices),
    }
    taken = [step for step, is_taken in steps.items() if is_taken]
    return f"with {' and '.join(taken)}" if taken else "rounded to nearest"


def _newest_unquantized() -> Path:
    for path in newest_first(Path()):
        try:
            with open_model_file(path) as file:
                if not file.is_quantized:
                    return path
        except ModelFileError as error:
            note(f"Skipping {path}: {error}")
    raise ModelFileError(
        "This folder has no unquantized .gguf file. Make one with ns-convert, or name a file, a folder or a hub id."
    )
