"""Opens an export on one execution provider. ONNX Runtime would fall back to the CPU without a word; this does not."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nspeed.errors import Error, ModelFileError, OptionError
from nspeed.extras import require

log = logging.getLogger("nspeed")

CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4  # Its errors reach us as exceptions, and would be printed a second time.
_ERRORS = 3  # But only its log says why a provider did not start.
_HEAVY_OPS = {"FusedGemm", "FusedMatMul", "Gemm", "MatMul", "MatMulNBits"}


def open_session(path: Path, provider: object, options: Mapping[str, object] | None, threads: int) -> Any:
    require("onnx", "onnxruntime")
    # Running a model sends nothing anywhere, unless the user has set this otherwise.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    name = _full_name(provider, onnxruntime.get_available_providers())
    if options is not None and not isinstance(options, Mapping):
        raise OptionError(f"provider_options must map names to values, and cannot be {options!r:.60}.")
    if options and name == CPU:
        raise OptionError(f"{CPU} takes no options. Leave out {', '.join(map(str, options))}.")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = _FATAL_ONLY if name == CPU else _ERRORS
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    given = {str(key): str(value) for key, value in (options or {}).items()}
    with explained(f"{name} cannot load {path}"):
        session = onnxruntime.InferenceSession(str(path), settings, providers=[(name, given)], enable_fallback=False)
    if name not in session.get_providers():
        raise Error(f"{name} did not start. Check its driver and libraries, or use the provider cpu.")
    if name != CPU:
        _check_placement(session, name)
    return session


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """ONNX Runtime's exceptions have no base class of their own."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ModelFileError(f"{failure}: {' '.join(str(error).split())[:400].rstrip('.')}.") from None


def short_name(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


def _full_name(provider: object, available: Sequence[str]) -> str:
    for name in available:
        if isinstance(provider, str) and short_name(provider) == short_name(name):
            return name
    raise OptionError(
        f"The provider {provider!r} is not available. This ONNX Runtime has {', '.join(available)}. "
        "Others come with their own builds of it, such as onnxruntime-gpu."
    )


def _check_placement(session: Any, name: str) -> None:
    parts = session.get_provider_graph_assignment_info()
    if not any(part.ep_name == name for part in parts):
        raise Error(f"{name} takes none of this model's ops, so all would run on the CPU. Use another provider.")
    # Arithmetic on shapes always stays on the CPU, and costs nothing.
    left = Counter(node.op_type for part in parts if part.ep_name == CPU for node in part.get_nodes())
    if heavy := [f"{count} {op}" for op, count in sorted(left.items()) if op in _HEAVY_OPS]:
        log.warning("%s does not take these ops, which run on the CPU: %s.", name, ", ".join(heavy))
