"""Convert, quantize and run language models on CPUs."""

from pkgutil import extend_path

from nspeed.errors import Error

# Inside a checkout this folder shadows the installed package, and only that one holds the compiled core.
__path__ = extend_path(__path__, __name__)

__all__ = ["Error"]
