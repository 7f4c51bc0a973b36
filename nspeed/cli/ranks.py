"""Commands that split their models over the ranks of `mpiexec`."""

from contextlib import suppress
from functools import partial
from typing import Any

import click

from nspeed.cli.common import Command, note
from nspeed.errors import Error
from nspeed.runtime.parallel.job import run_parallel
from nspeed.runtime.parallel.launch import launch


class ParallelCommand(Command):
    """Only rank 0 reads the flags and stdin, runs the command and prints."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if launch().rank:
            return []
        try:
            return super().parse_args(ctx, args)
        except (click.ClickException, click.exceptions.Exit):
            with suppress(Error):
                run_parallel(lambda: None)  # The other ranks are waiting to be dismissed.
            raise

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return run_parallel(partial(super().invoke, ctx))
        except Error as error:
            # The ranks could not meet, so each host speaks for itself.
            if launch().is_first_on_host:
                note(f"Error: {error}")
            ctx.exit(1)
