"""Quantizes a model file or a checkpoint, as the user's options ask."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from numpy.typing import NDArray

from nspeed import ir
from nspeed.api.foreign_files import missing_tokenizer_keys, open_model_file
from nspeed.api.tokenizer_cache import FileTokenizer
from nspeed.errors import ModelFileError, OptionError, WriteError
from nspeed.formats.gguf.metadata import get_str
from nspeed.formats.source import ModelSource, Progress
from nspeed.paths import PathLike, checked_output, is_checkpoint, merged_name, split_name, write_output
from nspeed.quantize.options import DECLARED, QuantizeKeywords, checked
from nspeed.runtime.whisper.settings import SPEECH_KEY
from nspeed.utils.files import check_room
from nspeed.utils.hub import one_lookup
from nspeed.utils.platform.shell import quoted
from nspeed.utils.system import thread_count
from nspeed.utils.validation import when_out_of_memory

if TYPE_CHECKING:
    from nspeed.quantize.config import Settings
    from nspeed.quantize.recipe import Recipe

_RECIPE_BYTES_PER_TENSOR = 100


def quantize_model(
    model: PathLike,
    out_file: PathLike | None = None,
    *,
    threads: int | None = None,
    revision: str | None = None,
    token: str | None = None,
    lora: PathLike | None = None,
    pooling: str | None = None,
    progress: Progress | None = None,
    **options: Unpack[QuantizeKeywords],
) -> Path:
    """Quantize an unquantized model file, a hub id or a checkpoint folder, and return the new file's path.

    Unless `precision` says otherwise, the defaults are int4 (fp16 for a speech model, int7 for an embedder or a
    reranker), sym and fp16 scales. `override` maps patterns of tensor names to types. The default name is like
    `<model>-int4-g128.gguf`, in the current folder, with a number if a different file has it. A checkpoint is read with
    no f32 copy, and takes `lora` and `pooling` as in `convert_model`.

    `method` is auto, rtn, gptq, smoothquant or best. Below 8 bits, auto calibrates, which takes minutes, and may mix
    types within the size of the named one. rtn rounds at once to exactly that type. Each flag of `ns-quantize` is
    an option of the same name.
    """
    path, _ = write_quantized(
        model,
        out_file,
        options,
        threads=threads,
        revision=revision,
        token=token,
        lora=lora,
        pooling=pooling,
        progress=progress,
    )
    return path


@when_out_of_memory("Quantizing ran out of memory. Use fewer threads, lower calib_iters or calib_len, or method rtn.")
@one_lookup()
def write_quantized(
    model: PathLike,
    out_file: PathLike | None,
    options: Mapping[str, Any],
    *,
    threads: int | None = None,
    revision: str | None = None,
    token: str | None = None,
    lora: PathLike | None = None,
    pooling: str | None = None,
    progress: Progress | None = None,
) -> tuple[Path, "Recipe"]:
    """As `quantize_model`, and also returns what was done to each matrix."""
    # Importing this module must not import calibration, which running a model does not need.
    from nspeed.quantize.calibration.text import check_exists
    from nspeed.quantize.pipeline import QuantizeRequest, quantize

    if unknown := [name for name in options if name not in DECLARED]:
        known = ", ".join(
            ["model", "out_file", *DECLARED, "threads", "revision", "token", "lora", "pooling", "progress"]
        )
        raise OptionError(f"quantize_model has no option {unknown[0]!r}. It takes {known}.")
    if calib := options.get("calib"):
        check_exists(checked("calib", calib))
    model, revision, lora, options = _to_quantize(model, revision, token, lora, options)
    job, save_recipe = QuantizeRequest.of(options), options.get("save_recipe")
    scales_path = Path(job.options.act_scales).expanduser() if job.options.act_scales else None
    threads, inputs = thread_count(threads), (model, lora, job.options.calib, scales_path)
    own = None if is_checkpoint(model, revision) else FileTokenizer(Path(model))
    # A recipe may be updated in place: it has been read by now, and is replaced only by a whole one.
    recipe_path = None if save_recipe is None else checked_output(save_recipe, *inputs)

    def output() -> Path:
        if out_file is None:  # It replaces nothing, so it may even be the input's name, as for an fp16 file.
            path = checked_output(f"{merged_name(model, lora)}-{job.suffix}.gguf")
        else:
            path = checked_output(out_file, *inputs, options.get("recipe"))
        if recipe_path and recipe_path.resolve() == path.resolve():
            raise OptionError(f"The model and its recipe cannot both be written to {path}.")
        return path

    path = output()
    scales = _arrays(scales_path)
    with _unquantized(model, revision, token, lora, pooling) as source:
        is_speech, is_pooled = (
            SPEECH_KEY in source.metadata,
            bool(ir.from_json(get_str(source.metadata, ir.GRAPH_KEY)).pooled),
        )
        if (is_speech or is_pooled) and not options.get("recipe"):  # They have other default weight types.
            job = QuantizeRequest.of(options, is_speech=is_speech, is_pooled=is_pooled)
            path = output()
        if _is_for_llama_cpp(job.formats):
            from nspeed.convert.mmproj.text_only import for_llama_cpp

            source = for_llama_cpp(source)
        if recipe_path:
            check_room(recipe_path, _RECIPE_BYTES_PER_TENSOR * len(source.tensors))
        path, used = write_output(
            path,
            lambda file: quantize(
                source,
                file,
                job.formats,
                options=job.options,
                threads=threads,
                progress=progress,
                act_scales=scales,
                tokenizer=lambda: missing_tokenizer_keys(source, own, None, None) if own else {},
            ),
            is_default=out_file is None,
        )
        if used.file_type is not None and not used.is_smoothed:
            from nspeed.convert.llama_cpp.differences import report_differences

            report_differences(source)
    if recipe_path:
        try:
            used.save(recipe_path)
        except WriteError as error:
            raise WriteError(f"{path} is written, but not its recipe. {error}") from None
    return path, used


def _to_quantize(
    model: PathLike,
    revision: str | None,
    token: str | None,
    lora: PathLike | None,
    options: Mapping[str, Any],
) -> tuple[PathLike, str | None, PathLike | None, Mapping[str, Any]]:
    """The model, revision, adapter and options, with what the model's name says of them."""
    if not (is_checkpoint(model, revision) or split_name(model).is_on_hub):
        return model, revision, lora, options
    from nspeed.api.hub_gguf import fetch_gguf
    from nspeed.api.naming import Checkpoint, identify, tag_options

    found = identify(model, revision, token, lora)
    if not isinstance(found, Checkpoint):
        if lora is not None:
            raise OptionError(f"An adapter is merged into a checkpoint, and {model} is a GGUF file. Name the former.")
        return fetch_gguf(found, token, only_floats=True), None, None, options
    if found.tag == "f32":
        raise OptionError(f"f32 is not quantized. Leave the tag out, or use ns-convert {quoted(model)}.")
    if found.tag and (given := [name for name in ("weight_dtype", "precision", "recipe") if options.get(name)]):
        raise OptionError(f"{model} names its type already. Leave {given[0]} out, or the tag.")
    return found.model, found.revision, found.lora, {**options, **(tag_options(found.tag) if found.tag else {})}


def _is_for_llama_cpp(formats: "Settings | Recipe") -> bool:
    from nspeed.quantize.config import GgmlScheme, Settings

    return isinstance(formats.scheme, GgmlScheme) if isinstance(formats, Settings) else formats.file_type is not None


def _arrays(path: Path | None) -> dict[str, NDArray[Any]] | None:
    if path is None:
        return None
    from nspeed.convert.readers.arrays import read_arrays

    return read_arrays(path)


@contextmanager
def _unquantized(
    model: PathLike, revision: str | None, token: str | None, lora: PathLike | None, pooling: str | None
) -> Iterator[ModelSource]:
    if is_checkpoint(model):
        from nspeed.convert import open_checkpoint

        yield open_checkpoint(model, revision=revision, token=token, lora=lora, pooling=pooling)
        return
    if lora is not None:
        raise OptionError(f"An adapter is merged into a checkpoint, and {model} is a file. Name the base's checkpoint.")
    if pooling is not None:
        raise OptionError(f"pooling is for a checkpoint, and {model} is a file, whose graph is fixed.")
    with open_model_file(model) as file:
        if file.is_quantized:
            raise ModelFileError(
                f"{model} is already quantized, and rounding it again would add to its error. "
                "Quantize the unquantized file or the checkpoint."
            )
        from nspeed.convert.llama_cpp.ollama import without_other_parts

        yield without_other_parts(file.source())
