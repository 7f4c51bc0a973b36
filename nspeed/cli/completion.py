"""What a shell offers on Tab. Flags take free text, in many spellings, so click alone knows no choices."""

import copy
from collections.abc import Sequence
from functools import partial

import click
from click.shell_completion import CompletionItem

_PATHS = {"DATASET", "FILE", "MODEL", "PATH", "SOURCE"}


class CompletingCommand(click.Command):
    """Completes each value by its metavar: a path for FILE or MODEL, and the words of `sym|asym`."""

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        params = super().get_params(ctx)
        # click parses leniently only when it is completing.
        return [_completing(param) for param in params] if ctx.resilient_parsing else params

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """Each flag once: as the help spells it, unless the user has begun the other spelling."""
        documented = {name for param in super().get_params(ctx) for name in (*param.opts, *param.secondary_opts)}
        once: dict[str, CompletionItem] = {}
        for item in sorted(super().shell_complete(ctx, incomplete), key=lambda item: item.value not in documented):
            once.setdefault(item.value.replace("-", "_"), item)
        return list(once.values())


def _completing(original: click.Parameter) -> click.Parameter:
    param = copy.copy(original)
    long_names = [name[2:] for name in param.opts if name.startswith("--")]
    others = [f"--{name.replace(old, new)}" for name in long_names for old, new in ("_-", "-_")]
    param.opts = list(dict.fromkeys([*param.opts, *others]))
    if param.type is click.STRING:
        param.shell_complete = partial(_values, param)  # type: ignore[method-assign]
    return param


def _values(param: click.Parameter, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
    # Every positional argument is a model.
    metavar = "MODEL" if isinstance(param, click.Argument) else param.metavar or ""
    kinds = metavar.removesuffix("...").split("|")
    words = [kind for kind in kinds if kind.islower()] or _listed_values(param.name or "")
    matches = [CompletionItem(word) for word in words if word.lower().startswith(incomplete.lower())]
    is_path = param.name == "tokenizer" or not _PATHS.isdisjoint(kinds)
    # bash offers either words or files. A word wins once it has been begun.
    if is_path and not (matches and incomplete):
        return [CompletionItem(incomplete, type="file")]
    return [CompletionItem(incomplete, type="dir")] if kinds == ["DIR"] else matches


def _listed_values(name: str) -> Sequence[str]:
    """The values that are too many for a metavar. They are imported here, so that no command starts slower."""
    from nspeed.quantize.scheme import MODES
    from nspeed.quantize.weight_types import ALL_PRECISIONS, WEIGHT_DTYPES
    from nspeed.runtime.engine import CACHE_TYPES

    values: dict[str, Sequence[str]] = {
        "act_quant_mode": MODES,
        "compute_dtype": ("auto", "int8", "bf16", "fp16", "fp32"),
        "memory_dtype": ("auto", *CACHE_TYPES),
        "memory_dtypes": ("auto", *CACHE_TYPES),
        "precision": tuple(ALL_PRECISIONS),
        "scale_dtype": ("fp32", "fp16", "bf16", "fp8"),
        "weight_dtype": WEIGHT_DTYPES,
    }
    return values.get(name, ())
