"""Which format each matrix gets."""

from nspeed.formats.weight_format import Format, Plain
from nspeed.ir import Role
from nspeed.quantize import catalog
from nspeed.quantize.settings import Settings

# The head's inputs have a few channels that are hundreds of times larger than the rest, and these multiply its
# rounding errors straight into the logits. In small groups, such a channel also spoils fewer activations.
_VOCABULARY_GROUP = 32


def choose_format(role: Role, settings: Settings) -> Format:
    form = settings.format
    if role is Role.LINEAR or isinstance(form, Plain):
        return form
    scale = "f16" if form.scale == "e8m0" else form.scale  # A power of two would waste up to one of the eight bits.
    return catalog.describe("int8", _VOCABULARY_GROUP, False, scale, form.compute)
