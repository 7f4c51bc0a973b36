"""SmoothQuant's options, under IPEX's names."""

import os
from dataclasses import dataclass, fields
from typing import Any

from nspeed.errors import OptionError
from nspeed.utils.validation import choose, flag, share

CRITERIA = ("min", "mean", "max")
_USUAL_ALPHA = 0.5
_FINEST_STEP = 0.01


@dataclass(frozen=True)
class Search:
    """How `alpha="auto"` finds each layer's alpha."""

    init_alpha: float
    alpha_min: float = 0.0
    alpha_max: float = 1.0
    alpha_step: float = 0.1
    shared_criterion: str = "mean"
    enable_blockwise_loss: bool = False

    @property
    def candidates(self) -> list[float]:
        """Those closest to the start come first, and so win a tie."""
        steps = int((self.alpha_max - self.alpha_min) / self.alpha_step + 1e-6)
        grid = {round(self.alpha_min + step * self.alpha_step, 6) for step in range(steps + 1)}
        return sorted(grid | {self.init_alpha}, key=lambda alpha: (abs(alpha - self.init_alpha), alpha))

    def shared(self, alphas: list[float]) -> float:
        """The one alpha of matrices that read the same input."""
        return {"min": min(alphas), "mean": round(sum(alphas) / len(alphas), 6), "max": max(alphas)}[
            self.shared_criterion
        ]


@dataclass(frozen=True)
class Smoothing:
    alpha: float = _USUAL_ALPHA  # With a search, its start.
    search: Search | None = None
    folding: bool = False  # Smooth only where the scales fold into the op before.
    act_scales: str | None = None


SEARCH_OPTIONS = tuple(one.name for one in fields(Search))
SMOOTHING_OPTIONS = ("alpha", *SEARCH_OPTIONS, "folding", "act_scales")


def parse_smoothing(
    alpha: Any = _USUAL_ALPHA, folding: Any = False, act_scales: Any = None, **search: Any
) -> Smoothing:
    folding, act_scales = flag("folding", folding), scales_path(act_scales)
    if str(alpha).lower() != "auto":
        if search:
            raise OptionError(f"{next(iter(search))} applies only to a search. Add alpha auto.")
        return Smoothing(share("alpha", alpha, ", or auto"), None, folding, act_scales)
    least, most = share("alpha_min", search.get("alpha_min", 0)), share("alpha_max", search.get("alpha_max", 1))
    if least > most:
        raise OptionError(f"alpha_min {least:g} is more than alpha_max {most:g}.")
    start = share("init_alpha", search.get("init_alpha", min(max(least, _USUAL_ALPHA), most)))
    if not least <= start <= most:
        raise OptionError(f"init_alpha {start:g} is outside the range from alpha_min {least:g} to alpha_max {most:g}.")
    step = share("alpha_step", search.get("alpha_step", Search.alpha_step), least=_FINEST_STEP)
    criterion = choose("shared_criterion", search.get("shared_criterion", Search.shared_criterion), CRITERIA)
    blockwise = flag("enable_blockwise_loss", search.get("enable_blockwise_loss", False))
    return Smoothing(start, Search(start, least, most, step, criterion, blockwise), folding, act_scales)


def scales_path(value: Any) -> str | None:
    if value is not None and not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise OptionError(f"act_scales must be a file, not {value!r:.60}.")
    return None if value is None else str(os.fspath(value))
