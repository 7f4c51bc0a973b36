"""The images of ns-run, which go with every prompt."""

from collections.abc import Mapping
from typing import Any

from nspeed.cli.common import note
from nspeed.media.images import read_image
from nspeed.model import Model

_USUAL_PROMPT = "Describe this image."


def read_images(flags: Mapping[str, Any]) -> list[Any]:
    """Read each once, and before the model, which may take long to fetch."""
    return [read_image(source) for source in flags["images"]]


def prompt_for_images(model: Model) -> str:
    """Stands in for a prompt that was not given. A captioning model needs none."""
    if model.media.require("image").flag("leads"):
        return ""
    note(f'Using the prompt "{_USUAL_PROMPT}" -p gives another.')
    return _USUAL_PROMPT
