"""Opens an ONNX export, as the engine and the metadata that a `Model` is made of."""

from collections.abc import Mapping
from pathlib import Path

from nspeed.errors import ModelFileError, OptionError
from nspeed.formats.gguf.metadata import get_int
from nspeed.formats.source import Metadata
from nspeed.runtime.onnx import layout
from nspeed.runtime.onnx.engine import OnnxEngine, open_session
from nspeed.runtime.parallel.job import current_leader
from nspeed.utils.system import thread_count


def refuse_options(memory_dtype: str, pin_threads: bool, numa: str, tokenizer: object, revision: object) -> None:
    """The options of `load` that only a model file can honour."""
    given = {
        f"memory_dtype {memory_dtype}": memory_dtype not in ("auto", "f32"),
        "pin_threads": pin_threads,
        "numa": numa != "off",
        "tokenizer": tokenizer is not None,
        "revision": revision is not None,
        "mpiexec": current_leader() is not None,
    }
    if refused := [name for name, is_given in given.items() if is_given]:
        raise OptionError(f"An ONNX export cannot honour {' or '.join(refused)}. Leave it out, or run the model file.")


def open_export(
    path: Path, provider: str, provider_options: Mapping[str, object] | None, threads: int | None, **limits: int | None
) -> tuple[OnnxEngine, Metadata]:
    threads = thread_count(threads)
    session = open_session(path, provider, provider_options, threads)
    try:
        metadata = layout.metadata_from_json(session.get_modelmeta().custom_metadata_map[layout.METADATA_KEY])
    except (KeyError, ValueError):
        raise ModelFileError(f"{path} has lost its tokenizer and settings. Export the model again.") from None
    if get_int(metadata, layout.VERSION_KEY) > layout.VERSION:
        raise ModelFileError(f"A newer nspeed exported {path}. Upgrade, or export the model again.")
    return OnnxEngine(path, session, metadata, threads=threads, **limits), metadata
