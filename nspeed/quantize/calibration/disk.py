"""Checks that the disk can take a calibrated run, which writes its file only after most of the work."""

from dataclasses import replace
from pathlib import Path

from nspeed.formats.save import file_bytes
from nspeed.formats.source import ModelSource
from nspeed.formats.weights.weight_format import DEFAULT_ACTIVATIONS, Tiled
from nspeed.quantize.best.bit_allocation import stored_bytes
from nspeed.quantize.calibration.input_groups import find_sites
from nspeed.quantize.calibration.session import route_of, writer_formats
from nspeed.quantize.recipe import Recipe
from nspeed.utils.files import check_room


def check_disk(source: ModelSource, path: Path, recipe: Recipe, growth: int = 0, probes: int = 0) -> None:
    """The method best starts from the smallest formats. It adds `growth` bytes, and its probes take `probes`."""
    formats = {name: choice.format for name, choice in recipe.choices.items()}
    # Static scales have no ranges yet, and take next to no room.
    tiled = {
        name: replace(form, activations=DEFAULT_ACTIVATIONS)
        for name, form in formats.items()
        if isinstance(form, Tiled)
    }
    size = file_bytes(source, formats | tiled) + growth
    temporary = 0
    if not recipe.is_smoothed:  # The rounded matrices wait in a file until the last one is done.
        names = (name for site in find_sites(route_of(source), tiled) for name in site.names)
        temporary = growth + sum(stored_bytes(tiled[name], source.tensors[name].shape) for name in names)
    has_text = recipe.method.text.calib or recipe.method.smoothing.act_scales
    writer = 0 if has_text else file_bytes(source, writer_formats(source))
    # The copy that writes the text, and then the probes, are gone before rounding starts.
    check_room(path, size, max(temporary, writer - size, probes - size))
