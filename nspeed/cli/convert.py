"""ns-convert."""

from typing import Any

import click
from click import option

from nspeed.api.convert import convert_and_verify, convert_model
from nspeed.cli.common import Command, heading, progress_bar, unneeded_option
from nspeed.cli.flags import Words, count_option, file_option, folder_option, output_option, switch
from nspeed.cli.model_argument import model_argument, one_model
from nspeed.convert import model_types
from nspeed.convert.layers.pooling import MODES, POOLINGS
from nspeed.errors import CheckpointError
from nspeed.utils.files import size_text
from nspeed.utils.validation import listed

pooling_option = option(
    "--pooling",
    type=Words(*POOLINGS),
    metavar="MODE",
    help=f"For an embedder whose checkpoint does not say how it pools: {listed(MODES)}. rank is for Qwen3-Reranker.",
)


@click.command(
    "convert",
    cls=Command,
    examples=[
        "ns-convert HuggingFaceTB/SmolLM2-360M-Instruct --outtype bf16 -o model.gguf",
        "ns-convert my-adapter --verify",
    ],
)
@model_argument()
@output_option("--outfile", "outfile", help="The file to write.  [default: <model>-<outtype>.gguf]")
@option(
    "--outtype",
    type=Words("f32", "f16", "bf16"),
    help="The weights' type. In a quantized checkpoint it is that of the matrices without codes, and may be int8.  "
    "[default: f32; in a quantized checkpoint, as they are]",
)
@folder_option("--lora", help="Merge this PEFT adapter, a folder or a hub id, into the weights.")
@switch("--verify", help="Keep the file only if its ids and logits match transformers'.")
@count_option("-t", "--threads", help="nspeed's threads.  [default: the physical cores]")
@switch("--list", "list_types", help="List the supported model types.")
@heading("The checkpoint")
@option("--revision", metavar="R", help="A branch, tag or commit on the hub.")
@option("--token", metavar="T", help="A hub access token.  [default: HF_TOKEN or the saved login]")
@file_option("--config-file", help="Use this in place of the checkpoint's config.json.")
@switch("--text_only", help="Leave out the vision tower, as llama.cpp needs.")
@pooling_option
@option(
    "--like", metavar="FAMILY", help="Try it as this model type, and keep the file only if it matches transformers."
)
@heading("A quantized checkpoint")
@file_option("--low_precision_checkpoint", help="A GPTQ state dict, whose layers replace MODEL's.")
@option(
    "--compute_dtype",
    "--lowp-mode",
    type=Words("auto", "int8", "bf16", "fp16", "fp32"),
    metavar="DTYPE",
    default="auto",
    show_default=True,
    help="The type that a quantized checkpoint's matmuls run in: int8, bf16, fp16 or fp32. auto is int8 for integers.",
)
@heading("From neural-speed")
@option(
    "--format",
    type=click.Choice(["GGUF"], case_sensitive=False),
    expose_value=False,
    help="GGUF is the only format, whatever the file's suffix.",
)
@unneeded_option("--use_quantized_model", "a quantized checkpoint is recognised by its config", is_flag=True)
def command(model: str | None, model_flag: str | None, verify: bool, list_types: bool, **options: Any) -> None:
    """Convert a Hugging Face checkpoint to a GGUF file.

    MODEL is the hub id or folder of a checkpoint, or of an adapter that names its base. One in fp8 or NVFP4, or that
    GPTQ, AWQ, AutoRound, compressed-tensors or bitsandbytes has quantized, keeps its codes.
    """
    model = one_model(model, model_flag)
    if list_types:
        if model is not None:
            raise click.UsageError("--list converts nothing. Give either MODEL or --list.")
        print("\n".join(model_types()))
        return
    if model is None and (model := options["lora"]):
        options["lora"] = None
    if model is None:
        raise click.UsageError("Name a hub id or a folder, such as HuggingFaceTB/SmolLM2-360M-Instruct.")

    if verify or options["like"] is not None:
        if options.pop("low_precision_checkpoint") is not None or options.pop("compute_dtype").lower() != "auto":
            raise click.UsageError(
                f"{'--verify' if verify else '--like'} compares unquantized models, "
                "so it takes no --low_precision_checkpoint or --compute_dtype."
            )
        with progress_bar("Converting and verifying") as progress:
            path, verification = convert_and_verify(model, progress=progress, **options)
        print("\n".join(verification.lines()), flush=True)
        if not verification.ok:
            raise CheckpointError(f"The converted model does not match transformers, so {path} was not written.")
    else:
        with progress_bar("Converting") as progress:
            path = convert_model(model, progress=progress, **options)
    print(f"Wrote {path} ({size_text(path.stat().st_size)})")
