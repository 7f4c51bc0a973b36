"""Everything that was decided for one matrix."""

from dataclasses import dataclass

from nspeed.formats.weight_format import Format, Tiled


@dataclass(frozen=True)
class Choice:
    format: Format
    feedback: bool = False  # GPTQ, or else the nearest code.
    channel_scales: bool = False
    hadamard: int = 0
    alpha: float | None = None  # SmoothQuant's.

    @property
    def has_transform(self) -> bool:
        return self.channel_scales or bool(self.hadamard)

    @property
    def is_static(self) -> bool:
        return isinstance(self.format, Tiled) and self.format.is_static

    @property
    def is_calibrated(self) -> bool:
        return self.feedback or self.has_transform or self.is_static or self.alpha is not None
