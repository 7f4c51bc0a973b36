"""The types of flags' values, and the flags that derive from declared options (`nspeed.utils.validation`)."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any, TypeAlias, get_args, get_origin

import click
from click.shell_completion import CompletionItem

from nspeed.utils.validation import declarations

Flag: TypeAlias = Callable[[Any], Any]

COUNT = click.IntRange(min=1)
# It checks nothing, since the name may be a hub id or a URL, and the API has better messages for a bad file.
PATH = click.Path(readable=False)

count_option = partial(click.option, type=COUNT, metavar="N")
file_option = partial(click.option, type=PATH, metavar="FILE")
folder_option = partial(click.option, shell_complete=click.Path(file_okay=False).shell_complete, metavar="DIR")
model_option = partial(click.option, "-m", "--model", type=PATH, metavar="MODEL")
output_option = partial(file_option, "-o", "--output")
switch = partial(click.option, is_flag=True)


class Words(click.types.StringParamType):
    """Like `click.Choice` for the shell, but any text passes: the API checks it, and knows its other spellings."""

    def __init__(self, *words: str, or_path: bool = False) -> None:
        self._words, self._or_path = words, or_path

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "|".join(self._words)

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        matches = [CompletionItem(word) for word in self._words if word.lower().startswith(incomplete.lower())]
        # bash offers either words or files. A word wins once it has been begun.
        return (
            PATH.shell_complete(ctx, param, incomplete) if self._or_path and not (matches and incomplete) else matches
        )


def declared_flags(options: Any, **overrides: dict[str, Any]) -> dict[str, Flag]:
    """A flag for each option of this dataclass that has help. One that is left out gives None, or () if it repeats.

    `overrides` has further arguments of `click.option` for some of them.
    """
    flags: dict[str, Flag] = {}
    declared = declarations(options)
    for field in fields(options):
        if (one := declared.get(field.name)) is None or not one.help:
            continue
        repeats = get_origin(field.type) is tuple
        types = () if repeats else get_args(field.type) or (field.type,)
        attributes: dict[str, Any] = {"metavar": one.metavar, "multiple": repeats}
        if bool in types:
            attributes |= {"is_flag": True, "default": None}
        elif one.choices or one.is_path:
            attributes["type"] = Words(*one.choices, or_path=one.is_path)
        elif int in types or float in types:
            number, metavar = (int, "N") if int in types else (float, "X")
            attributes |= {"type": number, "metavar": one.metavar or metavar}
        attributes |= {"help": one.help.format(default=field.default), **overrides.get(field.name, {})}
        flags[field.name] = click.option(*one.flags or [f"--{field.name}"], field.name, **attributes)
    return flags


def with_flags(*flags: Flag) -> Flag:
    """One decorator for all of them, which the help lists in this order."""

    def decorate(command: Any) -> Any:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate


def at_most_one(flags: Mapping[str, Any], *names: str) -> None:
    given = [name for name in names if flags[name] not in (None, ()) and flags[name] is not False]
    if len(given) > 1:
        raise click.UsageError(f"Give --{given[0]} or --{given[1]}, not both.")


def comma_list(kind: Callable[..., Any]) -> Callable[..., tuple[Any, ...]]:
    """The callback of a flag that may be repeated, and whose values may also have commas between them."""
    return lambda ctx, flag, values: tuple(kind(item.strip(), flag, ctx) for one in values for item in one.split(","))
