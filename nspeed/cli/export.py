"""ns-export."""

import click
from click import option

from nspeed.cli.common import Command, progress_bar
from nspeed.cli.flags import Words, count_option, folder_option, model_option
from nspeed.tools.onnx.export import data_files, export_onnx
from nspeed.utils.files import size_text


@click.command("export", cls=Command, examples=["ns-export -m model.gguf -o exported"])
@model_option(required=True, help="A file, a folder or a hub name.")
@folder_option("-o", "--output", "--onnx", "folder", required=True, help="The folder for model.onnx and its weights.")
@option(
    "--compute_dtype",
    type=Words("auto", "fp32"),
    default="auto",
    show_default=True,
    help="auto lets a provider compute in int8 where the model file does.",
)
@count_option("-t", "--threads", help="Threads for making a checkpoint's file first.  [default: the physical cores]")
def command(model: str, folder: str, compute_dtype: str, threads: int | None) -> None:
    """Export a decoder to ONNX, for ONNX Runtime's providers.

    ns-run -m DIR --provider NAME then generates from it.
    """
    with progress_bar("Exporting") as progress:
        path = export_onnx(model, folder, compute_dtype=compute_dtype, threads=threads, progress=progress)
    size = sum(file.stat().st_size for file in (path, *data_files(path.parent)))
    print(f"Wrote {path} ({size_text(size)} with its weights)")
