"""pyproject.toml against the code. The packages themselves are built and tried by .ci/packages."""

import ast
import re
import sys
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import pytest
from click.testing import CliRunner

import nspeed
from nspeed.cli.main import COMMANDS, main

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
MODULES = {"markdown-it-py": "markdown_it", "pillow": "PIL", "pyyaml": "yaml"}
NEVER_IMPORTED = {"mpich", "protobuf", "tiktoken"}  # mpi4py, sentencepiece and transformers load these.


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, level=0):
                yield module
            case ast.Call(ast.Name("import_module") | ast.Attribute(attr="import_module"), [ast.Constant(module)]):
                yield module


def test_each_import_is_declared_and_each_dependency_is_used():
    extras = [lines for extra, lines in PROJECT["optional-dependencies"].items() if extra not in ("lint", "test")]
    names = {re.match(r"[\w-]+", line)[0] for lines in (PROJECT["dependencies"], *extras) for line in lines}
    imported = {module.split(".")[0] for path in (ROOT / "nspeed").rglob("*.py") for module in imported_modules(path)}
    declared = {MODULES.get(name, name.replace("-", "_")) for name in names - NEVER_IMPORTED}
    assert imported - sys.stdlib_module_names - {"nspeed"} == declared


def test_each_command_has_a_script_of_its_own():
    scripts = {name: resolve_name(target) for name, target in PROJECT["scripts"].items()}
    assert scripts == {"nspeed": main, **{f"ns-{name}": main.get_command(None, name) for name in COMMANDS}}


@pytest.mark.parametrize("script", PROJECT["scripts"])
def test_each_script_prints_the_version(script):
    result = CliRunner().invoke(resolve_name(PROJECT["scripts"][script]), ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"nspeed {nspeed.__version__}\n")
