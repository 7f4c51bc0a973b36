"""ns-quantize."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from nspeed.api.convert import convert_model
from nspeed.api.load import open_model_file
from nspeed.api.quantize import quantize_model
from nspeed.cli.common import Command, encoding_option, note, progress_bar, unneeded_option
from nspeed.errors import ModelFileError
from nspeed.formats.gguf.reader import GgufParts
from nspeed.formats.model_file import ModelFile
from nspeed.formats.weights.ggml_blocks import is_ggml_block
from nspeed.formats.weights.weight_format import Tiled
from nspeed.paths import newest_first
from nspeed.quantize import Settings
from nspeed.quantize.calibration.graph import reads_text
from nspeed.quantize.config import FEEDBACK_OPTIONS, METHODS, TEXT_OPTIONS, usual_dtype
from nspeed.quantize.pipeline import Job
from nspeed.quantize.smoothquant.options import CRITERIA, SMOOTHING_OPTIONS
from nspeed.quantize.weight_types import ALL_PRECISIONS, WEIGHT_DTYPES
from nspeed.utils.files import size_text

Function = TypeVar("Function", bound=Callable[..., Any])

_CALIBRATION_FLAGS = (
    click.option(
        "--method",
        metavar="|".join(METHODS),
        help="rtn rounds to the nearest code, and the others calibrate. best loses the least.  [default: rtn]",
    ),
    click.option("--target_size", metavar="SIZE", help="For best: the most that the file may take, such as 900MB."),
    click.option(
        "--calib",
        metavar="DATASET",
        help="Text, JSON Lines, Parquet or a hub data set to calibrate on.  [default: the model writes its own]",
    ),
    click.option("--calib_iters", type=int, metavar="N", help="Windows of calibration text.  [default: 32]"),
    click.option("--calib_len", type=int, metavar="N", help="Tokens per window.  [default: 512]"),
    click.option("--calib_seed", type=int, metavar="N", help="Seeds the shuffle or the model's text.  [default: 0]"),
    click.option(
        "--calib_shuffle/--no_calib_shuffle",
        default=None,
        help="Draw the windows at random, or take the first ones.  [default: shuffle]",
    ),
    click.option(
        "--calib_field", metavar="NAME", help="The rows' field.  [default: text, or the only one with strings]"
    ),
    click.option("--calib_config", metavar="NAME", help="A hub data set's config."),
    click.option("--calib_split", metavar="NAME", help="A hub data set's split.  [default: train]"),
    encoding_option,
    click.option(
        "--damp", type=float, metavar="D", help="GPTQ's damping, as a share of the mean input energy.  [default: 0.01]"
    ),
    click.option(
        "--act_order/--no_act_order", default=None, help="GPTQ rounds the strongest inputs first.  [default: on]"
    ),
    click.option("--recipe", metavar="FILE", help="Take each matrix's format and method from this file."),
    click.option("--save_recipe", metavar="FILE", help="Write each matrix's format and method as JSON."),
)


def calibration_flags(function: Function) -> Function:
    for flag in reversed(_CALIBRATION_FLAGS):
        function = flag(function)
    return function


_SMOOTHING_FLAGS = (
    click.option(
        "--alpha",
        metavar="A|auto",
        help="How much of the inputs' spread smoothquant moves to the weights, from 0 to 1.  [default: 0.5]",
    ),
    click.option("--init_alpha", type=float, metavar="A", help="Where auto starts.  [default: 0.5]"),
    click.option("--alpha_min", type=float, metavar="A", help="The least that auto tries.  [default: 0]"),
    click.option("--alpha_max", type=float, metavar="A", help="The most that auto tries.  [default: 1]"),
    click.option("--alpha_step", type=float, metavar="A", help="The step between those.  [default: 0.1]"),
    click.option(
        "--shared_criterion",
        metavar="|".join(CRITERIA),
        help="How auto joins the alphas of matrices that read one input.  [default: mean]",
    ),
    click.option(
        "--enable_blockwise_loss",
        is_flag=True,
        default=None,
        help="auto judges by each block's output, not the layer's.",
    ),
    click.option("--folding", is_flag=True, default=None, help="Smooth only where the scales fold into the op before."),
    click.option(
        "--act_scales", metavar="FILE", help="Each layer's largest inputs, as .safetensors, .npz, .json or .pt."
    ),
)


def smoothing_flags(function: Function) -> Function:
    for flag in reversed(_SMOOTHING_FLAGS):
        function = flag(function)
    return function


@click.command("quantize", cls=Command)
@click.argument("model", required=False)
@click.option("--model_file", metavar="MODEL", help="Another way to give MODEL.")
@click.option("--out_file", metavar="FILE", help="The file to write.  [default: like <model>-int4-g128.gguf]")
@click.option("--nthread", type=click.IntRange(min=1), metavar="N", help="Threads.  [default: the physical cores]")
@click.option("--weight_dtype", metavar="DTYPE", help=", ".join(WEIGHT_DTYPES) + ".  [default: int4; for speech, fp16]")
@click.option(
    "--group_size",
    metavar="N",
    default=0,
    show_default=True,
    help="Weights per scale. -1 is per channel; 0 is per channel for 8 bits and 128 below.",
)
@click.option("--alg", metavar="sym|asym", help="asym adds a zero point per group.  [default: sym]")
@click.option(
    "--scale_dtype",
    metavar="DTYPE",
    help="fp32, fp16, bf16 or fp8.  [default: fp16, or bf16 where that lacks the range]",
)
@click.option(
    "--compute_dtype",
    "--lowp-mode",
    "compute_dtype",
    metavar="DTYPE",
    default="auto",
    show_default=True,
    help="The type that matmuls run in: int8, bf16, fp16 or fp32. auto is int8 where the weights allow it.",
)
@click.option("--use_ggml", is_flag=True, help="Write the ggml type that the other flags describe, for llama.cpp too.")
@click.option("--precision", metavar="NAME", help=f"A name for a set of these flags: {', '.join(ALL_PRECISIONS)}.")
@click.option(
    "--override",
    metavar="GLOB=DTYPE",
    multiple=True,
    help="Another weight type, f32 or precision for some matrices, such as '*.ffn_down=int8'. The last match wins.",
)
@click.option(
    "--act_quant_mode",
    metavar="MODE",
    help="Which int8 activations share a scale: PER_TENSOR, PER_IC_BLOCK, PER_BATCH, PER_BATCH_IC_BLOCK or STATIC, "
    "each also with _SYM.  [default: PER_BATCH_IC_BLOCK_SYM]",
)
@click.option(
    "--low_precision_checkpoint", metavar="FILE", help="A GPTQ state dict for MODEL, whose codes are kept as they are."
)
@unneeded_option("--model_name", "a model file describes its own architecture", metavar="NAME")
@calibration_flags
@smoothing_flags
def command(
    model: str | None, model_file: str | None, out_file: str | None, nthread: int | None, **options: Any
) -> None:
    """Quantize a model's weights.

    MODEL is an unquantized GGUF file, a hub id or a checkpoint folder. The default is the newest unquantized .gguf in
    the current folder.
    """
    if model is not None and model_file is not None:
        raise click.UsageError("Give the model once: as MODEL or with --model_file. --out_file names the output.")
    if (state_dict := options.pop("low_precision_checkpoint")) is not None:
        return _import(model or model_file, state_dict, out_file, options["compute_dtype"])
    job = _job(**options)  # A bad flag is reported before any model is looked at.
    source = model if model is not None else model_file
    if source is None:
        source = str(_newest_unquantized())
        note(f"Using {source}, the newest unquantized model in this folder.")

    with progress_bar("Quantizing") as progress:
        path = quantize_model(source, out_file, threads=nthread, progress=progress, **options)

    with ModelFile(path) as file:
        count = sum(math.prod(weight.shape) for weight in file.weights.values())
        bits = 8 * sum(weight.nbytes for weight in file.weights.values()) / count
        could_calibrate = job.method.name == "rtn" and reads_text(file.graph)
    before = f"{size_text(4 * count)} at f32"
    if Path(source).is_file():
        with GgufParts(source) as parts:
            before = size_text(parts.nbytes)
    print(f"Wrote {path}: {before} -> {size_text(path.stat().st_size)}, {bits:.2f} bits per weight")
    if could_calibrate and isinstance(job.formats, Settings) and (advice := _advice(job.formats)):
        note(advice)


def _import(model: str | None, state_dict: str, out_file: str | None, compute_dtype: str) -> None:
    context = click.get_current_context()
    for name in context.params.keys() - {
        "model",
        "model_file",
        "out_file",
        "compute_dtype",
        "low_precision_checkpoint",
    }:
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
            compute_dtype=compute_dtype,
            progress=progress,
        )
    print(f"Wrote {path} ({size_text(path.stat().st_size)})")


def _job(
    method: str | None, target_size: str | None, recipe: str | None, save_recipe: str | None, **options: Any
) -> Job:
    calibration = {name: options.pop(name) for name in (*TEXT_OPTIONS, *FEEDBACK_OPTIONS, *SMOOTHING_OPTIONS)}
    options["weight_dtype"] = usual_dtype(method, options["weight_dtype"], options["precision"])
    return Job.of(Settings(**options), method, target_size, recipe, **calibration)


def _advice(settings: Settings) -> str | None:
    if not isinstance(settings.format, Tiled) or settings.format.bits > 4:
        return None
    if is_ggml_block(settings.format):
        return "--method gptq loses less at this size, and --method best, which only nspeed runs, less still."
    return "--method best takes longer, and loses much less quality at this size."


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
