"""Convert, quantize and run language models on CPUs."""

import logging
from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING

from nspeed.errors import CheckpointError, Error, InputError, ModelFileError, OptionError, OutOfMemoryError

# Inside a checkout this folder shadows the installed package, and only that one holds the compiled core.
__path__ = extend_path(__path__, __name__)

__version__ = "0.1.0"

# With no handler at all, Python would print our warnings on an app's stderr.
logging.getLogger("nspeed").addHandler(logging.NullHandler())

__all__ = [
    "CheckpointError",
    "Error",
    "GenerationOptions",
    "InputError",
    "Model",
    "ModelFileError",
    "OptionError",
    "OutOfMemoryError",
    "PerplexityResult",
    "Result",
    "Segment",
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
    from nspeed.model import GenerationOptions, Model, Result, convert_model, load, quantize_model
    from nspeed.runtime.parallel.job import run_parallel
    from nspeed.runtime.transcript import Segment, Transcript
    from nspeed.tools.export import export_onnx
    from nspeed.tools.perplexity import PerplexityResult, perplexity
else:
    # NumPy and the compiled core load on first use, so that importing the package costs an app nothing.
    def __getattr__(name):
        if name in ("PerplexityResult", "perplexity"):
            return getattr(import_module("nspeed.tools.perplexity"), name)
        if name == "run_parallel":
            return import_module("nspeed.runtime.parallel.job").run_parallel
        if name == "export_onnx":
            return import_module("nspeed.tools.export").export_onnx
        if name in ("Segment", "Transcript"):
            return getattr(import_module("nspeed.runtime.transcript"), name)
        if name in __all__:
            return getattr(import_module("nspeed.model"), name)
        raise AttributeError(f"module 'nspeed' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
