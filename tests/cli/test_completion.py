"""Completion, asked for as a shell asks: through the environment."""

import pytest
from click.testing import CliRunner

from nspeed.cli.main import COMMANDS, main
from nspeed.quantize.config import Settings
from support.commands import ns_ok

PROGRAMS = ["nspeed", *(f"ns-{name}" for name in COMMANDS)]


def ask(program, instruction, **env):
    command = main if program == "nspeed" else main.get_command(None, program.removeprefix("ns-"))
    env[f"_{program.upper().replace('-', '_')}_COMPLETE"] = instruction
    result = CliRunner().invoke(command, prog_name=program, env=env, catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def offered(line):
    """What bash is given at the end of this line. A path is left to the shell, and shown here as <file> or <dir>."""
    words = line.split(" ")
    answer = ask(words[0], "bash_complete", COMP_WORDS=line, COMP_CWORD=str(len(words) - 1))
    return [value if kind == "plain" else f"<{kind}>" for kind, value in (item.split(",") for item in answer.split())]


@pytest.mark.parametrize("program", PROGRAMS)
def test_each_program_completes_in_each_shell(program):
    variable = f"_{program.upper().replace('-', '_')}_COMPLETE"
    for shell, position in {"bash": "1", "zsh": "1", "fish": "--vers"}.items():
        assert f"{variable}={shell}_complete" in ask(program, f"{shell}_source")
        assert "--version" in ask(program, f"{shell}_complete", COMP_WORDS=f"{program} --vers", COMP_CWORD=position)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("nspeed ", [*COMMANDS, "pull", "list", "rm"]),
        ("nspeed qu", ["quantize"]),
        ("ns-quantize --gro", ["--group_size"]),
        ("ns-quantize --group-", ["--group-size"]),
        ("ns-convert --config", ["--config-file"]),
        ("ns-quantize --alg ", ["sym", "asym"]),
        ("nspeed quantize --weight_dtype fp8", ["fp8", "fp8_e5m2"]),
        ("ns-quantize --weight-dtype N", ["nf4"]),
        ("ns-quantize --method=b", ["best"]),
        ("ns-quantize --alpha ", ["auto"]),
        ("ns-run -m missing.gguf -n x --memory_dtype b", ["bf16"]),
        ("ns-run --output-format s", ["srt"]),
        ("ns-perplexity --memory_dtype i", ["int8", "int8_rotated"]),
        ("ns-run --draft lo", ["lookup"]),
        ("ns-run -p ", []),
        ("ns-convert --token ", []),
        *((line, ["<file>"]) for line in ("ns-inspect ", "ns-convert a/", "ns-quantize --alg sym ", "ns-bench -m a ")),
        *((f"ns-run {flag} ", ["<file>"]) for flag in ("-m", "-f", "--image", "--draft", "--tokenizer")),
        ("ns-export --onnx ", ["<dir>"]),
    ],
)
def test_what_is_offered(line, expected):
    assert offered(line) == expected


@pytest.mark.parametrize("name", COMMANDS)
def test_each_flag_that_takes_a_path_or_a_type_completes(name):
    for param in main.get_command(None, name).params:
        if any(word in (param.metavar or "") for word in ("FILE", "PATH", "DIR", "MODEL", "TYPE", "MODE", "|")):
            flag = f"{param.opts[0]} " if param.param_type_name == "option" else ""
            assert offered(f"ns-{name} {flag}") or param.metavar == "GLOB=DTYPE", param.name


@pytest.mark.parametrize("option", ["weight_dtype", "scale_dtype", "compute_dtype", "alg", "precision"])
def test_the_quantizer_takes_each_value_that_is_offered(option):
    values = offered(f"ns-quantize --{option} ")
    assert len(values) > 1
    for value in values:
        Settings(**{option: value})


def test_completing_leaves_the_help_as_it_was():
    before = ns_ok("quantize", "--help").stdout
    offered("ns-quantize --group-")
    assert ns_ok("quantize", "--help").stdout == before
