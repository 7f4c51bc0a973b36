"""Convert, quantize and run language models on CPUs."""

import logging
from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING

from nspeed.errors import (
    CheckpointError,
    Error,
    InputError,
    ModelFileError,
    OptionError,
    OutOfMemoryError,
    TooLongError,
)

# Inside a checkout this folder shadows the installed package, and only that one holds the compiled core.
__path__ = extend_path(__path__, __name__)

__version__ = "0.1.0"

# With no handler at all, Python would print our warnings on an app's stderr.
logging.getLogger("nspeed").addHandler(logging.NullHandler())

__all__ = [
    "CheckpointError",
    "Error",
    "Event",
    "GenerationOptions",
    "InputError",
    "Model",
    "ModelFileError",
    "OptionError",
    "OutOfMemoryError",
    "PerplexityResult",
    "Result",
    "Segment",
    "TooLongError",
    "ToolCall",
    "Transcript",
    "__version__",
    "convert_model",
    "export_onnx",
    "load",
    "perplexity",
    "quantize_model",
    "run_parallel",
]

if TYPE_CHECKING:
    from nspeed.api.convert import convert_model
    from nspeed.api.load import load
    from nspeed.api.quantize import quantize_model
    from nspeed.runtime.chat.events import Event, ToolCall
    from nspeed.runtime.model import Model
    from nspeed.runtime.options import GenerationOptions
    from nspeed.runtime.parallel.job import run_parallel
    from nspeed.runtime.results import Result
    from nspeed.runtime.whisper.transcript import Segment, Transcript
    from nspeed.tools.onnx.export import export_onnx
    from nspeed.tools.perplexity import PerplexityResult, perplexity
else:
    _HOMES = {
        "api.convert": ["convert_model"],
        "api.load": ["load"],
        "api.quantize": ["quantize_model"],
        "runtime.chat.events": ["Event", "ToolCall"],
        "runtime.model": ["Model"],
        "runtime.options": ["GenerationOptions"],
        "runtime.parallel.job": ["run_parallel"],
        "runtime.results": ["Result"],
        "runtime.whisper.transcript": ["Segment", "Transcript"],
        "tools.onnx.export": ["export_onnx"],
        "tools.perplexity": ["PerplexityResult", "perplexity"],
    }

    # NumPy and the compiled core load on first use, so that importing the package costs an app nothing.
    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"nspeed.{module}"), name)
        raise AttributeError(f"module 'nspeed' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
