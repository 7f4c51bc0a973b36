"""What every command shares: flag spellings, exit codes, notes on stderr, progress bars, tables and JSON.

A command is a function named `command` under `@click.command(cls=Command)`. It raises the library's errors as they are.
Its help shows its `examples`, and then its flags: first the common ones, and then those below each `heading`.
"""

import copy
import functools
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import click
from click.shell_completion import CompletionItem

from nspeed import __version__
from nspeed.errors import Error, OptionError
from nspeed.formats.source import Progress
from nspeed.utils.hub import download_bars
from nspeed.utils.platform.shell import ending_signals, is_closed_pipe, prepare_streams

# A shell reports a death by signal as 128 plus the signal's number.
EXIT_INTERRUPTED = 130
EXIT_CLOSED_PIPE = 141

CONTEXT_SETTINGS = {
    "help_option_names": ["-h", "--help"],
    "max_content_width": 110,
    "token_normalize_func": lambda name: name.replace("-", "_"),
}

version_option = click.version_option(__version__, message="nspeed %(version)s")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


def _checked_encoding(context: click.Context, _: click.Parameter, value: str | None) -> str | None:
    if value is not None and not context.resilient_parsing:
        from nspeed.datasets.text import check_encoding

        try:
            check_encoding(value)
        except OptionError as error:
            raise click.BadParameter(str(error)) from None
    return value


encoding_option = click.option(
    "--encoding",
    metavar="NAME",
    callback=_checked_encoding,
    help="The encoding of the text that is read, such as cp1251.  [default: Unicode or Windows-1252]",
)


def unneeded_option(flag: str, reason: str, **attributes: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A flag of neural-speed's that has nothing left to do. It is accepted with a note."""

    def explain(context: click.Context, _: click.Parameter, value: object) -> None:
        if value and not context.resilient_parsing:
            note(f"{flag} is not needed: {reason}.")

    return click.option(flag, expose_value=False, callback=explain, help=f"Not needed: {reason}.", **attributes)


def is_in_every_command(flag: click.Option) -> bool:
    return not {"--help", "--version"}.isdisjoint(flag.opts)


def heading(title: str) -> Callable[[Any], Any]:
    """A decorator among a command's flags. The help lists those below it, as far as the next, under this title."""

    def decorate(function: Any) -> Any:
        for flag in function.__click_params__:
            vars(flag).setdefault("heading", title)
        return function

    return decorate


class Program(click.Command):
    """What a shell starts: a command, or the group of all."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        prepare_streams()
        # On Windows, click would expand *, ~, $NAME and %NAME% in every argument, even in a quoted prompt.
        kwargs["windows_expand_args"] = False
        return super().main(*args, **kwargs)


class Command(Program):
    """A command that takes each long flag in either spelling, and fails with one message and no traceback."""

    def __init__(self, *args: Any, examples: Sequence[str] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.examples = examples
        self.context_settings.update(CONTEXT_SETTINGS)
        version_option(self)

    def flags_by_heading(self, ctx: click.Context) -> dict[str, list[click.Option]]:
        flags = [flag for flag in self.get_params(ctx) if isinstance(flag, click.Option)]
        has_headings = any(hasattr(flag, "heading") for flag in flags)
        groups: dict[str, list[click.Option]] = {}
        for flag in flags:
            usual = "Options" if not has_headings else "Help" if is_in_every_command(flag) else "Common"
            groups.setdefault(getattr(flag, "heading", usual), []).append(flag)
        return groups

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self.examples:
            with formatter.section("Examples"):
                for line in self.examples:  # They are not wrapped, so that they can be pasted.
                    formatter.write(f"{'':{formatter.current_indent}}{line}\n")
        for title, flags in self.flags_by_heading(ctx).items():
            if records := [record for flag in flags if (record := flag.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl(records)

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        # click parses leniently only when it is completing, and then it looks flags up by their exact spelling.
        params = super().get_params(ctx)
        return [_in_both_spellings(param) for param in params] if ctx.resilient_parsing else params

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """Each flag once: as the help spells it, unless the user has begun the other spelling."""
        once: dict[str, CompletionItem] = {}
        for item in super().shell_complete(ctx, incomplete):
            once.setdefault(item.value.replace("-", "_"), item)
        return list(once.values())

    def invoke(self, ctx: click.Context) -> Any:
        if sys.stdout is None:
            raise click.ClickException("stdout is closed. To drop the output, send it to a null device.")
        try:
            with _process_settings(), download_bars():
                result = super().invoke(ctx)
                sys.stdout.flush()
                return result
        except KeyboardInterrupt:
            if sys.stderr.isatty():
                note("")
            ctx.exit(EXIT_INTERRUPTED)
        except (Error, MemoryError, OSError) as error:
            if isinstance(error, OSError) and is_closed_pipe(error):
                _discard_output()
                ctx.exit(EXIT_CLOSED_PIPE)
            note(f"Error: {_describe(error)}")
            try:
                sys.stdout.flush()
            except OSError:
                _discard_output()
            ctx.exit(2 if isinstance(error, OptionError) else 1)


def _in_both_spellings(original: click.Parameter) -> click.Parameter:
    param = copy.copy(original)
    others = [f"--{name[2:].replace(old, new)}" for name in param.opts if name[:2] == "--" for old, new in ("_-", "-_")]
    param.opts = list(dict.fromkeys([*param.opts, *others]))
    return param


def _describe(error: Exception) -> str:
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, OSError):
        if error.strerror is None:
            return str(error)
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return "There is not enough memory. Close other programs, or use a smaller model, context or batch."


def _discard_output() -> None:
    """Python flushes stdout as it exits, and would report the same failure a second time."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextmanager
def _process_settings() -> Iterator[None]:
    """Print the library's log on stderr, and turn signals into exceptions, so that a half-written file is removed."""
    logger, handler = logging.getLogger("nspeed"), _NoteHandler()
    with ExitStack() as undo:
        undo.callback(logger.setLevel, logger.level)
        undo.callback(logger.removeHandler, handler)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        if threading.current_thread() is threading.main_thread():
            for number in ending_signals():
                undo.callback(signal.signal, number, signal.signal(number, lambda caught, _: sys.exit(128 + caught)))
        yield


def note(message: str) -> None:
    """Print a line that is not a result."""
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress_bar(description: str) -> Iterator[Progress | None]:
    """A callback that draws a bar on stderr from its first call on, or None if stderr is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    with ExitStack() as stack:

        @functools.cache
        def start() -> Progress:
            from rich.console import Console
            from rich.markup import escape
            from rich.progress import BarColumn, TaskProgressColumn, TextColumn
            from rich.progress import Progress as Bars

            bars = Bars(
                TextColumn("{task.description}"),
                BarColumn(),
                TaskProgressColumn(),
                TextColumn("{task.fields[left]}", style="progress.remaining"),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            task, began = stack.enter_context(bars).add_task(escape(description), total=None, left=""), time.monotonic()
            return lambda done, total: bars.update(
                task, completed=done, total=total, left=time_left(time.monotonic() - began, done, total)
            )

        yield lambda done, total: start()(done, total)


def time_left(seconds: float, done: int, total: int) -> str:
    """By the mean rate so far. rich's own looks back 30 seconds, which is less than a large model's layer takes."""
    return f"{timedelta(seconds=round(seconds * max(0, total - done) / done))} left" if done else ""


def print_json(document: object) -> None:
    print(json.dumps(document, allow_nan=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> None:
    """Print a table to stdout, with the first `text_columns` columns flush left and the others flush right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    # A pipe has no width, and a program that reads it wants each row on one line.
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as capture:
        console.print(table)
    print(capture.get(), end="")


def profile_lines(seconds: Mapping[str, float]) -> list[str]:
    """Each kind of fused op with its time and share, the slowest first."""
    total = sum(seconds.values()) or 1.0
    slowest_first = sorted(seconds.items(), key=lambda item: -item[1])
    width = max(map(len, seconds), default=0)
    return [f"  {kind:<{width}}{1000 * spent:>10.2f} ms{spent / total:>8.1%}" for kind, spent in slowest_first]
