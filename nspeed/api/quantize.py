"""Quantizes a model file or a checkpoint, as the user's options ask."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from nspeed.api.load import missing_tokenizer_keys, open_model_file
from nspeed.api.tokenizer_cache import FileTokenizer
from nspeed.errors import ModelFileError, OptionError, WriteError, when_out_of_memory
from nspeed.formats.source import ModelSource, Progress
from nspeed.paths import PathLike, checked_output, is_checkpoint, model_name, write_output
from nspeed.quantize import Settings
from nspeed.quantize.scheme import Overrides, given_flags
from nspeed.runtime.whisper.settings import SPEECH_KEY
from nspeed.utils.files import check_room
from nspeed.utils.system import thread_count
from nspeed.utils.validation import refuses_unknown_options

_RECIPE_BYTES_PER_TENSOR = 100


@refuses_unknown_options
@when_out_of_memory("Quantizing ran out of memory. Use fewer threads, or lower calib_iters or calib_len.")
def quantize_model(
    model: PathLike,
    out_file: PathLike | None = None,
    *,
    weight_dtype: str | None = None,
    group_size: int = 0,
    alg: str | None = None,
    scale_dtype: str | None = None,
    compute_dtype: str = "auto",
    use_ggml: bool = False,
    precision: str | None = None,
    override: Overrides = None,
    method: str | None = None,
    calib: PathLike | None = None,
    calib_iters: int | None = None,
    calib_len: int | None = None,
    calib_seed: int | None = None,
    calib_shuffle: bool | None = None,
    calib_field: str | None = None,
    calib_config: str | None = None,
    calib_split: str | None = None,
    encoding: str | None = None,
    damp: float | None = None,
    act_order: bool | None = None,
    target_size: int | str | None = None,
    recipe: PathLike | None = None,
    save_recipe: PathLike | None = None,
    act_quant_mode: str | None = None,
    alpha: float | str | None = None,
    init_alpha: float | None = None,
    alpha_min: float | None = None,
    alpha_max: float | None = None,
    alpha_step: float | None = None,
    shared_criterion: str | None = None,
    enable_blockwise_loss: bool | None = None,
    folding: bool | None = None,
    act_scales: PathLike | None = None,
    threads: int | None = None,
    revision: str | None = None,
    token: str | None = None,
    progress: Progress | None = None,
) -> Path:
    """Quantize an unquantized model file, a hub id or a checkpoint folder, and return the new file's path.

    Unless `precision` says otherwise, the defaults are int4 (fp16 for a speech model), sym and fp16 scales. `override`
    maps patterns of tensor names to types. The default name is like `<model>-int4-g128.gguf`, in the current folder,
    with a number if a different file has it. A checkpoint is read with no f32 copy.

    `method` is rtn, gptq, smoothquant or best. The options from there to `save_recipe` are in
    docs/calibration.md, and those from `act_quant_mode` to `act_scales` in docs/smoothquant.md.
    """
    from nspeed.quantize import quantize
    from nspeed.quantize.config import usual_dtype
    from nspeed.quantize.pipeline import Job

    def job_for(weight_dtype: str | None) -> Job:
        settings = Settings(
            usual_dtype(method, weight_dtype, precision),
            group_size,
            alg,
            scale_dtype,
            compute_dtype,
            use_ggml=use_ggml,
            precision=precision,
            override=override,
            act_quant_mode=act_quant_mode,
        )
        return Job.of(
            settings,
            method,
            target_size,
            recipe,
            calib=calib,
            calib_iters=calib_iters,
            calib_len=calib_len,
            calib_seed=calib_seed,
            calib_shuffle=calib_shuffle,
            calib_field=calib_field,
            calib_config=calib_config,
            calib_split=calib_split,
            encoding=encoding,
            damp=damp,
            act_order=act_order,
            alpha=alpha,
            init_alpha=init_alpha,
            alpha_min=alpha_min,
            alpha_max=alpha_max,
            alpha_step=alpha_step,
            shared_criterion=shared_criterion,
            enable_blockwise_loss=enable_blockwise_loss,
            folding=folding,
            act_scales=act_scales,
        )

    job = job_for(weight_dtype)
    scales_file = job.method.smoothing.act_scales
    scales_path = None if scales_file is None else Path(scales_file).expanduser()
    threads, inputs = thread_count(threads), (model, job.method.text.calib, scales_path)
    own = None if is_checkpoint(model, revision) else FileTokenizer(Path(model))
    # A recipe may be updated in place: it has been read by now, and is replaced only by a whole one.
    recipe_path = None if save_recipe is None else checked_output(save_recipe, *inputs)

    def output() -> Path:
        if out_file is None:  # It replaces nothing, so it may even be the input's name, as for an fp16 file.
            path = checked_output(f"{model_name(model)}-{job.suffix}.gguf")
        else:
            path = checked_output(out_file, *inputs, recipe)
        if recipe_path and recipe_path.resolve() == path.resolve():
            raise OptionError(f"The model and its recipe cannot both be written to {path}.")
        return path

    path = output()
    job.method.text.check_exists()
    scales = _arrays(scales_path)
    with _unquantized(model, revision, token) as source:
        is_type_open = not use_ggml and all(one is None for one in (weight_dtype, precision, recipe))
        if is_type_open and job.method.name == "rtn" and SPEECH_KEY in source.metadata:
            # Even 8 bits change the transcripts of noisy speech, so codes are used only if an option needs them.
            needs_codes = group_size or alg or scale_dtype or act_quant_mode or _is_int8(compute_dtype)
            job = job_for("int8" if needs_codes else "fp16")
            path = output()
        if recipe_path:
            check_room(recipe_path, _RECIPE_BYTES_PER_TENSOR * len(source.tensors))
        path, used = write_output(
            path,
            lambda file: quantize(
                source,
                file,
                job.formats,
                method=job.method,
                threads=threads,
                progress=progress,
                act_scales=scales,
                tokenizer=lambda: missing_tokenizer_keys(source, own, None, None) if own else {},
            ),
            is_default=out_file is None,
        )
    if recipe_path:
        try:
            used.save(recipe_path)
        except WriteError as error:
            raise WriteError(f"{path} is written, but not its recipe. {error}") from None
    return path


def _is_int8(compute_dtype: str) -> bool:
    return given_flags(compute_dtype=compute_dtype).get("compute_dtype") == "int8"


def _arrays(path: Path | None) -> dict[str, NDArray[Any]] | None:
    if path is None:
        return None
    from nspeed.convert.readers.arrays import read_arrays

    return read_arrays(path)


@contextmanager
def _unquantized(model: PathLike, revision: str | None, token: str | None) -> Iterator[ModelSource]:
    if is_checkpoint(model):
        from nspeed.convert import open_checkpoint

        yield open_checkpoint(model, revision=revision, token=token)
        return
    with open_model_file(model) as file:
        if file.is_quantized:
            raise ModelFileError(
                f"{model} is already quantized, and rounding it again would add to its error. "
                "Quantize the unquantized file or the checkpoint."
            )
        yield file.source()
