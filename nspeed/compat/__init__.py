"""Runs programs that were written for neural-speed: change `from neural_speed` to `from nspeed.compat`."""

from nspeed.compat.model import Model
from nspeed.compat.server import ModelServer

__all__ = ["Model", "ModelServer"]
