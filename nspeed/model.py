"""The public API: the one place that joins conversion, quantization and the runtime.

`nspeed.convert` is imported only for a checkpoint or another tool's file, so that running ours never pays for it.
"""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from numpy.typing import NDArray

from nspeed import ir
from nspeed.cache import cache_folder, cached_file
from nspeed.errors import ModelFileError, OptionError
from nspeed.file_tokenizer import FileTokenizer
from nspeed.formats import tokenizer_keys
from nspeed.formats.model_file import ModelFile
from nspeed.formats.save import float_formats, save_model
from nspeed.formats.source import Metadata, ModelSource, Progress
from nspeed.paths import PathLike, checked_output, is_checkpoint, model_name
from nspeed.quantize import Settings, quantize
from nspeed.quantize.job import Job
from nspeed.quantize.method import usual_dtype
from nspeed.quantize.overrides import Overrides
from nspeed.runtime.checks import refuses_unknown_options
from nspeed.runtime.engine import CACHE_TYPES
from nspeed.runtime.exported.layout import find_export
from nspeed.runtime.hardware import default_threads, thread_count
from nspeed.runtime.model import Model, Result
from nspeed.runtime.options import GenerationOptions
from nspeed.spelling import choose

if TYPE_CHECKING:
    from nspeed.convert.verify import Verification

__all__ = ["GenerationOptions", "Model", "Result", "convert_model", "load", "quantize_model"]

# Small enough to download and start soon, and at 8 bits it answers as the original does.
FALLBACK_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FALLBACK_SETTINGS = Settings(weight_dtype="int8", group_size=128)

_FloatType: TypeAlias = Literal["f32", "f16", "bf16"]
_FLOAT_TYPES: tuple[_FloatType, ...] = ("f32", "f16", "bf16")

log = logging.getLogger("nspeed")


@refuses_unknown_options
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
    `<model>-<outtype>.gguf`, or `<model>-<adapter>-<outtype>.gguf`, in the current folder.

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
        choices.save(source, path, progress)
        return path
    choices.refuse_for_floats(model)
    float_type, path = _conversion_target(model, outfile, outtype, config_file, lora)
    save_model(path, source, float_formats(source, float_type), threads=default_threads(), progress=progress)
    return path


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
    target = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".nspeed-", dir=target.parent) as folder:
        candidate = convert_model(
            model,
            Path(folder, path.name),
            outtype=outtype,
            revision=revision,
            token=token,
            config_file=config_file,
            lora=lora,
            progress=progress,
        )
        verification = verify(candidate, model, revision=revision, token=token, config_file=config_file, lora=lora)
        if verification.ok:
            candidate.replace(target)
    return path, verification


@refuses_unknown_options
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

    Unless `precision` says otherwise, the defaults are int4, sym and fp16 scales. `override` maps patterns of tensor
    names to types. The default name is like `<model>-int4-g128.gguf`, in the current folder. A checkpoint is read with
    no f32 copy. `method` is rtn, gptq, smoothquant or best. The options from there to `save_recipe` are in
    docs/calibration.md, and those from `act_quant_mode` to `act_scales` in docs/smoothquant.md.
    """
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
    job = Job.of(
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
    threads, inputs = thread_count(threads), (model, job.method.text.calib, job.method.smoothing.act_scales)
    _is_checkpoint(model, revision)
    path = checked_output(f"{model_name(model)}-{job.suffix}.gguf" if out_file is None else out_file, *inputs, recipe)
    recipe_path = None if save_recipe is None else checked_output(save_recipe, *inputs)
    if recipe_path and recipe_path.resolve() == path.resolve():
        raise OptionError(f"The model and its recipe cannot both be written to {path}.")
    scales = _arrays(job.method.smoothing.act_scales)
    with _unquantized(model, revision, token) as source:
        used = quantize(
            source, path, job.formats, method=job.method, threads=threads, progress=progress, act_scales=scales
        )
    if recipe_path:
        used.save(recipe_path)
    return path


def _arrays(path: str | None) -> dict[str, NDArray[Any]] | None:
    if path is None:
        return None
    from nspeed.convert.arrays import read_arrays

    return read_arrays(Path(path).expanduser())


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


@refuses_unknown_options
def load(
    model: PathLike,
    *,
    threads: int | None = None,
    context_length: int | None = None,
    prompt_chunk: int | None = None,
    memory_dtype: str = "auto",
    pin_threads: bool = False,
    numa: str = "off",
    prefix_cache: bool | int = True,
    tokenizer: PathLike | None = None,
    revision: str | None = None,
    token: str | None = None,
    provider: str | None = None,
    provider_options: Mapping[str, object] | None = None,
    progress: Progress | None = None,
) -> Model:
    """Load a model file. A hub id or checkpoint folder is first converted, once, into the cache.

    `tokenizer` is a hub id, a folder or a tokenizer.json to use in place of the file's own. It must have the same ids.
    `pin_threads` keeps each thread on one core, and `numa="interleave"` spreads the weights over the memory nodes.
    `prefix_cache` is the most tokens to keep for later prompts that begin alike, or False to keep none.
    The folder of an ONNX export runs in ONNX Runtime, on the execution `provider`, which by default is the CPU's.
    """
    memory_dtype = choose("memory_dtype", memory_dtype, ("auto", *CACHE_TYPES))
    if export := find_export(model, provider):
        from nspeed.runtime.exported.model import OnnxModel, refuse_options

        refuse_options(memory_dtype, pin_threads, numa, tokenizer, revision)
        return OnnxModel(
            export,
            provider="cpu" if provider is None else provider,
            provider_options=provider_options,
            threads=threads,
            context_length=context_length,
            prompt_chunk=prompt_chunk,
            prefix_cache=prefix_cache,
        )
    if provider is not None or provider_options:
        raise OptionError(f"A provider runs an ONNX export, and {model} is not one. Make it with ns-export --onnx DIR.")
    path = model_path(model, revision=revision, token=token, progress=progress)
    if is_checkpoint(model) and not _is_quantized(path):
        log.info("Running %s unquantized. For a smaller and faster file: ns-quantize %s", model_name(model), model)
    own = FileTokenizer(path)
    return Model(
        path,
        threads=threads,
        context_length=context_length,
        prompt_chunk=prompt_chunk,
        memory_dtype=memory_dtype,
        pin_threads=pin_threads,
        numa=numa,
        prefix_cache=prefix_cache,
        complete=lambda source: {**_graph_keys(source, path), **_tokenizer_keys(source, own, tokenizer, token)},
    )


def open_model_file(path: PathLike) -> ModelFile:
    """A model file with its graph, whichever tool wrote it."""
    return ModelFile(path, lambda source: _graph_keys(source, path))


def _is_quantized(path: Path) -> bool:
    with ModelFile(path) as file:
        return file.is_quantized


def _graph_keys(source: ModelSource, path: PathLike) -> Metadata:
    if ir.GRAPH_KEY in source.metadata:
        return {}
    from nspeed.convert.foreign import foreign_graph

    return {ir.GRAPH_KEY: ir.to_json(foreign_graph(source, str(path)))}


def _tokenizer_keys(source: ModelSource, own: FileTokenizer, given: PathLike | None, token: str | None) -> Metadata:
    if given is None:
        return {} if tokenizer_keys.TOKENIZER_JSON in source.metadata else own.keys(source.metadata)
    from nspeed.convert.vocabulary import tokenizer_from_source

    return tokenizer_from_source(given, source, token)


def model_path(
    model: PathLike, *, revision: str | None = None, token: str | None = None, progress: Progress | None = None
) -> Path:
    """The model file that `model` stands for: itself, or the cached conversion of a hub id or folder."""
    if not _is_checkpoint(model, revision):
        return Path(model)
    from nspeed.convert.hub import checkpoint_identity

    def build(path: Path) -> None:
        log.info("Converting %s, once, into %s.", model, cache_folder())
        convert_model(model, path, revision=revision, token=token, progress=progress)

    origin = Path(model).resolve() if Path(model).is_dir() else model
    identity = checkpoint_identity(model, revision=revision, token=token)
    return cached_file(f"{model_name(origin)}-f32", [str(origin), revision, "f32"], identity, build)


def fallback_path(progress: Progress | None = None) -> Path:
    """The chat model that runs when no other is at hand. Once cached, it is used without asking the hub for news."""

    def build(path: Path) -> None:
        from nspeed.convert import open_checkpoint

        log.info("Fetching and quantizing %s, once, into %s.", FALLBACK_MODEL, cache_folder())
        quantize(open_checkpoint(FALLBACK_MODEL), path, FALLBACK_SETTINGS, progress=progress)

    name = f"{model_name(FALLBACK_MODEL)}-{FALLBACK_SETTINGS.suffix}"
    return cached_file(name, [FALLBACK_MODEL, None, repr(FALLBACK_SETTINGS)], "as first fetched", build)


def _is_checkpoint(model: PathLike, revision: str | None) -> bool:
    checkpoint = is_checkpoint(model)
    if revision is not None and not checkpoint:
        raise OptionError(f"A revision applies only to a hub id, and {model} is a file.")
    return checkpoint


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
