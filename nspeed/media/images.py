"""Reads a picture as it looks: upright, on white, and in 8-bit RGB."""

from __future__ import annotations

import io
import math
import os
import re
import warnings
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nspeed.errors import InputError
from nspeed.media.sources import name_of, read_bytes
from nspeed.utils import extras

if TYPE_CHECKING:
    from PIL.Image import Image

# A file, by its path, its URL, its bytes or as an open object; a PIL image; or pixels.
Picture: TypeAlias = "str | os.PathLike[str] | bytes | IO[bytes] | Image | NDArray[Any]"

MAX_PIXELS = 120 * 10**6
# Pillow knows more, but it reads some of those, such as EPS, by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
# MP4 and QuickTime, Matroska and WebM, and AVI. HEIF and AVIF have the first's box, with other brands.
_VIDEO = re.compile(rb"....ftyp(iso|mp4|avc1|qt  |M4V|3g)|\x1aE\xdf\xa3|RIFF....AVI ", re.DOTALL)
_ORIENTATION = 0x0112
_WHITES = (255, 1023, 4095, 65535)
_ARRAYS = "An image's array has the shape [height, width] or [height, width, 1 to 4 channels]"


def read_image(source: Any) -> Image:
    """The first frame, if there are several. The caller's own image is never changed."""
    extras.require("media", "PIL")
    import PIL.Image

    name = name_of(source, "The image")
    if isinstance(source, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(source, "read"):
        source = io.BytesIO(read_bytes(source, name))
    elif not isinstance(source, PIL.Image.Image):
        source = PIL.Image.fromarray(_channels_last(source))
    try:
        # Pillow warns of large images, for which we have our own limit, and of odd metadata.
        with warnings.catch_warnings(action="ignore"):
            image = _opened(source) if isinstance(source, io.BytesIO) else source
            _check_size(image.width * image.height, name)
            image.load()
            return _upright(_rgb(image), image)
    except InputError:
        raise
    except PIL.Image.DecompressionBombError:
        raise _too_large(name) from None
    except PIL.UnidentifiedImageError:
        if _VIDEO.match(source.getvalue()):
            raise InputError(
                f"{name} is a video, which nspeed does not take. Give some of its frames as images."
            ) from None
        raise InputError(
            f"{name} is damaged, or is not JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF. Convert it to one of those."
        ) from None
    except Exception as error:  # Pillow's decoders have no common error.
        raise InputError(f"{name} is damaged or cut short: {str(error)[:100]!r}. Copy or save it again.") from None


def stated_pixels(data: bytes) -> int:
    """From the file's header. It is 0 if that cannot be read, which `read_image` explains."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        return math.prod(_opened(io.BytesIO(data)).size)
    return 0


def _opened(file: IO[bytes]) -> Image:
    import PIL.Image

    PIL.Image.init()
    return PIL.Image.open(file, formats=[kind for kind in _FORMATS if kind in PIL.Image.OPEN])


def _too_large(name: str) -> InputError:
    return InputError(f"{name} is too large: the limit is {MAX_PIXELS / 1e6:g} million pixels. Scale it down.")


def _check_size(pixels: int, name: str) -> None:
    if pixels > MAX_PIXELS:
        raise _too_large(name)
    if not pixels:
        raise InputError(f"{name} is empty: it has no pixels.")


def _channels_last(given: Any) -> NDArray[np.uint8]:
    if not hasattr(given, "__array__"):
        raise InputError(f"An image is a path, a URL, a file's bytes, a PIL image or an array, not {given!r:.40}.")
    if hasattr(given, "detach"):  # NumPy can read neither a bfloat16 tensor nor one that tracks gradients.
        given = given.detach().float() if given.is_floating_point() else given
    values = np.asarray(given)
    if values.ndim == 3 and values.shape[2] > 4:
        values = values.transpose(1, 2, 0) if len(values) <= 4 else values
    if values.dtype.kind not in "buif" or values.ndim not in (2, 3) or values.shape[2:] > (4,) or not values.size:
        raise InputError(f"{_ARRAYS} and holds numbers. This one is {values.dtype} {list(values.shape)}.")
    _check_size(values.shape[0] * values.shape[1], "The image")
    return _eight_bits(values[..., 0] if values.shape[2:] == (1,) else values)


def _eight_bits(values: NDArray[Any]) -> NDArray[np.uint8]:
    """White is the lowest of the usual levels that fits. X-rays and cameras often put 10 or 12 bits into 16."""
    if values.dtype == np.uint8:
        return values
    whites = _WHITES if values.dtype.kind in "iu" else (1, *_WHITES)
    white = next((white for white in whites if values.min() >= 0 and float(values.max()) <= white), None)
    if white is None:
        raise InputError(
            f"The image has values from {values.min():g} to {values.max():g}. "
            "Give pixels from 0 to 1 or from 0 to 255, not normalised ones."
        )
    levels: NDArray[np.uint8] = np.rint(values.astype(np.float32) * np.float32(255 / white)).astype(np.uint8)
    return levels


def _rgb(image: Image) -> Image:
    import PIL.Image

    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would cut these off at 255.
        values = np.asarray(image)
        clear = values == image.info.get("transparency", -1)
        # A PPM file states its own white, which Pillow has scaled to 16 bits.
        states_white = image.mode == "I" and image.format == "PPM"
        levels = np.rint(values / 257).astype(np.uint8) if states_white else _eight_bits(values)
        image = PIL.Image.fromarray(np.where(clear, np.uint8(255), levels))
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _through_profile(image)
    elif image.has_transparency_data:
        straight = image.convert("LA") if image.mode == "La" else image
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), straight.convert("RGBA"))
    plain = image.convert("RGB")
    plain.info = {}  # With its EXIF, it would be turned a second time if it were read again.
    return plain


def _through_profile(image: Image) -> Image:
    """Inks look far duller than the plain formula makes them. That is still better than refusing a bad profile."""
    from PIL import ImageCms

    with suppress(ImportError, OSError, ImageCms.PyCMSError):
        inks = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        return ImageCms.profileToProfile(image, inks, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    return image


def _upright(image: Image, original: Image) -> Image:
    from PIL import ImageOps

    with suppress(Exception):  # Viewers show a photo whose EXIF is damaged, too.
        image.getexif()[_ORIENTATION] = original.getexif().get(_ORIENTATION, 1)
        ImageOps.exif_transpose(image, in_place=True)
    return image
