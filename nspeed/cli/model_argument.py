"""MODEL, which a command takes as its argument or with -m."""

import click

from nspeed.cli.flags import PATH, Flag, with_flags


def model_argument(*other_spellings: str) -> Flag:
    """Gives the parameters `model` and `model_flag`, for `one_model`."""
    names = "-m", "--model", *other_spellings, "model_flag"
    return with_flags(
        click.argument("model", type=PATH, required=False),
        click.option(*names, type=PATH, metavar="MODEL", help="Another way to give MODEL."),
    )


def one_model(argument: str | None, flag: str | None) -> str | None:
    if argument is not None and flag is not None:
        raise click.UsageError("Give the model once: as MODEL or with -m.")
    return flag if argument is None else argument
