"""Everything that was decided for one matrix."""

from dataclasses import dataclass

from nspeed.formats.weight_format import Format


@dataclass(frozen=True)
class Choice:
    format: Format
    feedback: bool = False  # GPTQ, or else the nearest code.
    channel_scales: bool = False
    hadamard: int = 0

    @property
    def has_transform(self) -> bool:
        return self.channel_scales or bool(self.hadamard)

    @property
    def is_calibrated(self) -> bool:
        return self.feedback or self.has_transform
