"""The metadata keys that say what quantization lost."""

from dataclasses import dataclass

import numpy as np

from nspeed.formats.gguf.metadata import damaged_key, get_float, get_int, get_str
from nspeed.formats.source import Metadata

QUALITY_KEYS = _METHOD, _KL, _TOP1, _TOKENS = tuple(
    f"nspeed.quality.{name}" for name in ("method", "kl", "top1_agreement", "tokens")
)
QUALITY_BYTES = 224  # The most that the keys add to a file, with its padding.


@dataclass(frozen=True)
class Quality:
    """A quantized model against the unquantized one, on text that it was not calibrated on."""

    method: str
    kl: float  # The mean KL divergence, in nats.
    top1_agreement: float  # The share of tokens at which both find the same next token likeliest.
    tokens: int

    def __str__(self) -> str:
        figures = f"KL divergence {self.kl:.3g}, top-1 agreement {self.top1_agreement:.1%}"
        return f"{figures}, on {self.tokens:,} held-out tokens"

    def metadata(self) -> Metadata:
        kl, top1 = np.float32(self.kl), np.float32(self.top1_agreement)
        return {_METHOD: self.method, _KL: kl, _TOP1: top1, _TOKENS: self.tokens}


def read_quality(metadata: Metadata) -> Quality | None:
    """None for a file that was not calibrated."""
    if _KL not in metadata:
        return None
    # Through text, a float32 keeps its short form.
    kl, top1 = (float(f"{get_float(metadata, key):.6g}") for key in (_KL, _TOP1))
    for key, is_valid in ((_KL, 0 <= kl < np.inf), (_TOP1, 0 <= top1 <= 1)):
        if not is_valid:
            raise damaged_key(key)
    return Quality(get_str(metadata, _METHOD), kl, top1, get_int(metadata, _TOKENS))
