"""llama.cpp keeps a model's vision tower in a second file, the mmproj, beside the text model's."""

from nspeed.convert.mmproj.reader import Mmproj

__all__ = ["Mmproj"]
