import errno
import importlib.metadata
import signal
import tomllib
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import nspeed
from nspeed.cli.common import Command
from nspeed.cli.main import COMMANDS, main
from support.commands import ns, ns_ok

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_script_is_the_subcommand_of_its_name(name):
    module, attribute = PROJECT["scripts"][f"ns-{name}"].split(":")
    assert getattr(importlib.import_module(module), attribute) is main.get_command(None, name)
    assert name in ns_ok("--help").stdout
    assert "Usage:" in ns_ok(name, "-h").stdout
    assert ns(name, "--no_such_flag").exit_code == 2


@pytest.mark.parametrize("args", [["--version"], ["run", "--version"]])
def test_the_version_is_the_projects(args):
    assert ns_ok(*args).stdout == f"nspeed {importlib.metadata.version('nspeed')}\n"


def test_an_unknown_command_is_a_usage_error():
    assert ns("common").exit_code == 2


@pytest.mark.parametrize(
    ("error", "exit_code", "message"),
    [
        (nspeed.OptionError("Bad flag."), 2, "Error: Bad flag.\n"),
        (nspeed.ModelFileError("Bad file."), 1, "Error: Bad file.\n"),
        (OSError(errno.EACCES, "Permission denied", "a.txt"), 1, "Error: a.txt: Permission denied.\n"),
        (MemoryError(), 1, "Error: There is not enough memory."),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_a_failure_is_one_line_and_an_exit_code(error, exit_code, message):
    @click.command(cls=Command)
    def fail():
        raise error

    result = CliRunner().invoke(fail, catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (exit_code, "")
    assert result.stderr.startswith(message)
    assert result.stderr.count("\n") == bool(message)


def test_a_terminated_command_cleans_up():
    cleaned = []

    @click.command(cls=Command)
    def work():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            cleaned.append(True)

    assert CliRunner().invoke(work).exit_code == 143
    assert cleaned
