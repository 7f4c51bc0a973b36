"""The flags of ns-quantize that choose a method, its calibration text and its recipe."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from nspeed.cli.common import encoding_option
from nspeed.quantize.method import METHODS

Function = TypeVar("Function", bound=Callable[..., Any])

_FLAGS = (
    click.option(
        "--method",
        metavar="|".join(METHODS),
        help="rtn rounds to the nearest code, and the others calibrate. best loses the least.  [default: rtn]",
    ),
    click.option("--target_size", metavar="SIZE", help="For best: the most that the file may take, such as 900MB."),
    click.option(
        "--calib",
        metavar="DATASET",
        help="Text, JSON Lines, Parquet or a hub data set to calibrate on.  [default: the model writes its own]",
    ),
    click.option("--calib_iters", type=int, metavar="N", help="Windows of calibration text.  [default: 32]"),
    click.option("--calib_len", type=int, metavar="N", help="Tokens per window.  [default: 512]"),
    click.option("--calib_seed", type=int, metavar="N", help="Seeds the shuffle or the model's text.  [default: 0]"),
    click.option(
        "--calib_shuffle/--no_calib_shuffle",
        default=None,
        help="Draw the windows at random, or take the first ones.  [default: shuffle]",
    ),
    click.option(
        "--calib_field", metavar="NAME", help="The rows' field.  [default: text, or the only one with strings]"
    ),
    click.option("--calib_config", metavar="NAME", help="A hub data set's config."),
    click.option("--calib_split", metavar="NAME", help="A hub data set's split.  [default: train]"),
    encoding_option,
    click.option(
        "--damp", type=float, metavar="D", help="GPTQ's damping, as a share of the mean input energy.  [default: 0.01]"
    ),
    click.option(
        "--act_order/--no_act_order", default=None, help="GPTQ rounds the strongest inputs first.  [default: on]"
    ),
    click.option("--recipe", metavar="FILE", help="Take each matrix's format and method from this file."),
    click.option("--save_recipe", metavar="FILE", help="Write each matrix's format and method as JSON."),
)


def calibration_flags(function: Function) -> Function:
    for flag in reversed(_FLAGS):
        function = flag(function)
    return function
