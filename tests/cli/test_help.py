import shlex
from pathlib import Path

import click
import pytest

from nspeed.cli.main import COMMANDS, main
from nspeed.cli.reference import reference
from support.commands import ns_ok

REFERENCE = Path(__file__).parents[2] / "docs" / "reference" / "flags.md"
SHORT_FLAGS = {"-m": "--model", "-o": "--output", "-t": "--threads"}

each_command = pytest.mark.parametrize("command", [main.get_command(None, name) for name in COMMANDS], ids=COMMANDS)


def test_the_reference_is_current():
    remake = "python -m nspeed.cli.reference > docs/reference/flags.md"
    assert REFERENCE.read_text(encoding="utf-8") == reference() + "\n", f"Run: {remake}"


def test_help_has_an_example_and_the_common_flags_first():
    text = ns_ok("run", "--help").stdout
    order = [
        "Examples:",
        "ns-run -m",
        "Common:",
        "-m, --model",
        "Sampling:",
        "  --top_p",
        "From neural-speed:",
        "Help:",
    ]
    places = [text.index(words) for words in order]
    assert places == sorted(places)


@each_command
def test_every_flag_has_a_meaning_and_a_row(command):
    section = reference().partition(f"## nspeed {command.name}\n")[2].partition("\n## ")[0]
    for flag in command.params:
        if isinstance(flag, click.Option) and flag.name != "version" and not flag.hidden:
            assert flag.help, flag.name
            assert all(spelling in section for spelling in flag.opts), flag.name


@each_command
def test_a_short_flag_means_the_same_everywhere(command):
    for flag in command.params:
        for short in SHORT_FLAGS.keys() & flag.opts:
            assert SHORT_FLAGS[short] in flag.opts


@each_command
def test_the_examples_use_flags_that_exist(command):
    spellings = {spelling for flag in command.params for spelling in (*flag.opts, *flag.secondary_opts)}
    for example in command.examples:
        words = shlex.split(example.rpartition(" | ")[2], comments=True)
        assert {word for word in words if word.startswith("-") and word[-1].isalpha()} <= spellings
