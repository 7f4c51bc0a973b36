"""`nspeed COMMAND`, which is the same as `ns-COMMAND`."""

from importlib import import_module

import click

from nspeed.cli.common import CONTEXT_SETTINGS, Program, version_option

COMMANDS = ("convert", "quantize", "run", "embed", "serve", "inspect", "bench", "perplexity", "eval", "export")
_MODULES = {"eval": "evaluate"}
_CACHE_COMMANDS = ("pull", "list", "rm")  # These have no ns- name.


class _LazyGroup(Program, click.Group):
    """Imports only the command that is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*COMMANDS, *_CACHE_COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module, name = _MODULES.get(cmd_name, cmd_name), "command"
        if cmd_name in _CACHE_COMMANDS:
            module, name = "cache", f"{cmd_name}_command"
        command: click.Command = getattr(import_module(f"nspeed.cli.{module}"), name)
        return command


@click.group(cls=_LazyGroup, context_settings=CONTEXT_SETTINGS)
@version_option
def main() -> None:
    """Convert, quantize and run language models on CPUs."""
