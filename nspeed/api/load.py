"""Loads a model from a file, a folder or the hub.

Conversion and quantization are imported only when they are used, so that running our files never pays for them.
"""

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from nspeed.api.foreign_files import graph_keys, missing_tokenizer_keys
from nspeed.api.foreign_files import open_model_file as open_model_file
from nspeed.api.mmproj import MmprojLoader
from nspeed.api.tokenizer_cache import FileTokenizer
from nspeed.errors import OptionError
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import Metadata, ModelSource, Progress
from nspeed.formats.weights.format_metadata import EXACT_KEY
from nspeed.model_cache import Record, cache_folder, cached_file
from nspeed.paths import PathLike, is_checkpoint, model_name, split_name
from nspeed.runtime.cache.cache_type import CACHE_TYPES
from nspeed.runtime.cache.disk_cache import DiskCache
from nspeed.runtime.cache.prompt_folder import open_prompt_folder
from nspeed.runtime.model import Model
from nspeed.runtime.onnx.layout import find_export
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from nspeed.utils.validation import choose, refuses_unknown_options

# Small enough to download and start soon, and at 8 bits it answers as the original does.
FALLBACK_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

log = logging.getLogger("nspeed")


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
    prompt_cache: PathLike | None = None,
    prompt_cache_mb: float | None = None,
    tokenizer: PathLike | None = None,
    mmproj: PathLike | None = None,
    allow_special_tokens: bool = False,
    revision: str | None = None,
    token: str | None = None,
    provider: str | None = None,
    provider_options: Mapping[str, object] | None = None,
    progress: Progress | None = None,
) -> Model:
    """Load a model file. A checkpoint or an adapter, by its hub id or folder, is first converted, once, into the cache.

    It stays exact, unless its name has a tag such as `owner/name:int4`. `owner/name-GGUF:Q4_K_M` and
    `hf.co/owner/name/file.gguf` are ready files on the hub.

    `tokenizer` is a hub id, a folder or a tokenizer.json to use in place of the file's own. It must have the same ids.
    `mmproj` is llama.cpp's file with the model's vision tower. By default, the first image finds it beside the model.
    `allow_special_tokens` lets the text of messages spell special tokens, so set it only if you trust that text.
    `pin_threads` keeps each thread on one core, and `numa="interleave"` spreads the weights over the memory nodes.
    `prefix_cache` is the most tokens to keep for later prompts that begin alike, or False to keep none.
    `prompt_cache` is a folder in which long prefixes outlast the process, up to `prompt_cache_mb` in all.
    The folder of an ONNX export runs in ONNX Runtime, on the execution `provider`, which by default is the CPU's.
    """
    memory_dtype = choose("memory_dtype", memory_dtype, ("auto", *CACHE_TYPES))
    if not isinstance(allow_special_tokens, bool):
        raise OptionError(f"allow_special_tokens must be True or False, not {allow_special_tokens!r:.60}.")
    if mmproj is not None and (not isinstance(mmproj, str | os.PathLike) or mmproj == ""):
        raise OptionError(f"mmproj must be the path of a file, not {mmproj!r:.60}.")
    folder = open_prompt_folder(prompt_cache, prompt_cache_mb)
    if export := find_export(model, provider):
        if mmproj is not None:
            raise OptionError("An ONNX export takes only text. Leave mmproj out.")
        from nspeed.runtime.onnx.engine import open_export, refuse_options

        if folder:
            raise OptionError("An ONNX export cannot keep its prompts on disk. Leave prompt_cache out.")
        refuse_options(memory_dtype, pin_threads, numa, tokenizer, revision)
        provider = "cpu" if provider is None else provider
        engine, metadata = open_export(
            export, provider, provider_options, threads, context_length=context_length, prompt_chunk=prompt_chunk
        )
        return Model(
            export, engine, Tokenizer(metadata, allow_special_tokens=allow_special_tokens), metadata, prefix_cache
        )
    if provider is not None or provider_options:
        raise OptionError(f"A provider runs an ONNX export, and {model} is not one. Make it with ns-export --onnx DIR.")
    path = model_path(model, revision=revision, token=token, threads=threads, progress=progress)
    if is_checkpoint(model) and (tags := _faster_tags(path)):
        log.info("Running %s unquantized. For a faster file, add %s to its name, or use ns-quantize.", model, tags)
    own, second_file = FileTokenizer(path), MmprojLoader(path, mmproj)

    def complete(source: ModelSource) -> Metadata:
        keys = {**graph_keys(source, path), **missing_tokenizer_keys(source, own, tokenizer, token)}
        second_file.check(source)
        return keys

    disk = DiskCache(folder, path) if folder else None
    loaded = Model.from_file(
        path,
        threads=threads,
        context_length=context_length,
        prompt_chunk=prompt_chunk,
        memory_dtype=memory_dtype,
        pin_threads=pin_threads,
        numa=numa,
        prefix_cache=prefix_cache,
        allow_special_tokens=allow_special_tokens,
        complete=complete,
    )
    second_file.offer_to(loaded)
    if disk:
        with ExitStack() as stack:
            stack.enter_context(loaded).generator.prefixes.back_with(disk)
            disk.attach(loaded.engine)
            stack.pop_all()
    return loaded


def _faster_tags(path: Path) -> str:
    """Empty if the file is quantized already. An embedder gains no speed from fewer bits than 7."""
    with ModelFile(path) as file:
        if EXACT_KEY not in file.metadata:
            return ""
        return ":int7" if file.graph.pooled else ":int8 or :int4"


def model_path(
    model: PathLike,
    *,
    revision: str | None = None,
    token: str | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Path:
    """The model file that `model` stands for: itself, one from the hub, or one that is made in the cache."""
    if not (is_checkpoint(model, revision) or split_name(model).is_on_hub):
        return Path(model)
    from nspeed.api.prepare import prepared_file

    return prepared_file(model, revision, token, threads, progress)


def fallback_path(progress: Progress | None = None) -> Path:
    """The chat model that runs when no other is at hand. Once cached, it is used without asking the hub for news."""
    from nspeed.quantize.config import Settings

    settings = Settings(weight_dtype="int8", group_size=128)

    def build(path: Path) -> None:
        from nspeed.convert import open_checkpoint
        from nspeed.quantize.options import RTN
        from nspeed.quantize.pipeline import quantize

        log.info("Fetching and quantizing %s, once, into %s.", FALLBACK_MODEL, cache_folder())
        quantize(open_checkpoint(FALLBACK_MODEL), path, settings, options=RTN, progress=progress)

    name = f"{model_name(FALLBACK_MODEL)}-{settings.suffix}"
    key, record = [FALLBACK_MODEL, None, repr(settings)], Record(FALLBACK_MODEL, settings.suffix)
    return cached_file(name, key, "as first fetched", build, or_older=True, record=record)
