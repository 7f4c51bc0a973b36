"""The flags of ns-quantize that belong to SmoothQuant."""

import click

from nspeed.cli.calibration_flags import Function
from nspeed.quantize.smooth.options import CRITERIA

_FLAGS = (
    click.option(
        "--alpha",
        metavar="A|auto",
        help="How much of the inputs' spread smoothquant moves to the weights, from 0 to 1.  [default: 0.5]",
    ),
    click.option("--init_alpha", type=float, metavar="A", help="Where auto starts.  [default: 0.5]"),
    click.option("--alpha_min", type=float, metavar="A", help="The least that auto tries.  [default: 0]"),
    click.option("--alpha_max", type=float, metavar="A", help="The most that auto tries.  [default: 1]"),
    click.option("--alpha_step", type=float, metavar="A", help="The step between those.  [default: 0.1]"),
    click.option(
        "--shared_criterion",
        metavar="|".join(CRITERIA),
        help="How auto joins the alphas of matrices that read one input.  [default: mean]",
    ),
    click.option(
        "--enable_blockwise_loss",
        is_flag=True,
        default=None,
        help="auto judges by each block's output, not the layer's.",
    ),
    click.option("--folding", is_flag=True, default=None, help="Smooth only where the scales fold into the op before."),
    click.option(
        "--act_scales", metavar="FILE", help="Each layer's largest inputs, as .safetensors, .npz, .json or .pt."
    ),
)


def smoothing_flags(function: Function) -> Function:
    for flag in reversed(_FLAGS):
        function = flag(function)
    return function
