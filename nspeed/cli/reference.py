"""The manual's reference of flags: `python -m nspeed.cli.reference > docs/reference/flags.md`."""

import inspect
import re
from collections.abc import Iterator

import click

from nspeed.cli.common import CONTEXT_SETTINGS, Command, is_in_every_command
from nspeed.cli.main import main

_INTRODUCTION = """\
# Flags

<!-- Made from the commands' help by `python -m nspeed.cli.reference > docs/reference/flags.md`. -->

A long flag takes either spelling: `--group_size` or `--group-size`. Every command also has `--help` and `--version`.
"""
# Flags, and words with characters that Markdown would act on.
_CODE = re.compile(r"(?<![\w-])--?[a-z][\w-]*|(?:'[^']*\{[^']*'|[^\s(]*[<{*$\[_][^\s]*?)(?=[.,;:)]*(?:\s|$))")


def reference() -> str:
    context = click.Context(main, **CONTEXT_SETTINGS)  # type: ignore[arg-type]
    commands = {name: main.get_command(context, name) for name in main.list_commands(context)}
    lines = [_INTRODUCTION, "| Command | Job |", "|---|---|"]
    sections: list[str] = []
    for name, command in commands.items():
        assert isinstance(command, Command)
        own = click.Context(command, info_name=f"nspeed {name}", **command.context_settings)
        lines.append(f"| [`nspeed {name}`](#nspeed-{name}) | {_cell(command.get_short_help_str(200))} |")
        sections += _section(command, own)
    return "\n".join(lines + sections)


def _section(command: Command, context: click.Context) -> Iterator[str]:
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    yield from ("", f"## {context.command_path}", "", f"`{usage}`")
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        is_verbatim = paragraph.startswith("\b\n")
        yield from ("", f"```{paragraph[1:]}\n```" if is_verbatim else _marked(paragraph))
    if command.examples:
        yield from ("", "```sh", *command.examples, "```")
    for title, flags in command.flags_by_heading(context).items():
        records = [flag.get_help_record(context) for flag in flags if not is_in_every_command(flag)]
        if rows := [_row(*record) for record in records if record]:
            yield from ("", f"| {title} | Default | Meaning |", "|---|---|---|", *rows)


def _row(spelling: str, text: str) -> str:
    """click puts the default, the bounds and the word "required" in brackets after the text."""
    meaning, *brackets = text.split("  [")
    facts = [fact for one in brackets for fact in one.removesuffix("]").split("; ")]
    defaults = [fact for fact in facts if fact.startswith("default: ") or fact == "required"]
    default = "; ".join(fact.removeprefix("default: ") for fact in defaults)
    bounds = "".join(f" ({fact})" for fact in facts if fact not in defaults and not fact.startswith("x>"))
    name = spelling.replace("|", "\\|")
    return f"| `{name}` | {_cell(default)} | {_cell(meaning + bounds)} |"


def _marked(text: str) -> str:
    return _CODE.sub(r"`\g<0>`", text)


def _cell(text: str) -> str:
    return _marked(text).replace("|", "\\|")


if __name__ == "__main__":
    print(reference())
