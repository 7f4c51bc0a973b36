"""Runs the commands, in this process or in a new one, and checks how they fail."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from nspeed.cli.main import main

SLOW_IMPORTS = {"gguf", "huggingface_hub", "jinja2", "rich", "torch", "transformers"}
SLOW_IMPORTS |= {"llguidance", "matplotlib", "prompt_toolkit", "pyarrow", "scipy"}


def ns(*args, input=None):
    """An exception that the command does not turn into a message fails the test."""
    return CliRunner().invoke(main, [str(arg) for arg in args], input=input, catch_exceptions=False)


def ns_ok(*args, input=None):
    result = ns(*args, input=input)
    assert result.exit_code == 0, result.stderr
    return result


def ns_json(*args, input=None):
    return json.loads(ns_ok(*args, "--json", input=input).stdout)


def assert_refused(args, exit_code, *words):
    """The command fails with one message that has these words, and leaves the current folder as it was."""
    before = folder_contents(Path())
    result = ns(*args)
    errors = [line for line in result.stderr.splitlines() if line.startswith("Error: ")]
    assert (result.exit_code, len(errors), result.stdout) == (exit_code, 1, ""), result.stderr
    assert all(word in errors[0] for word in words), errors[0]
    assert folder_contents(Path()) == before


def folder_contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def start_ns(*args, python_flags=(), env=None, **popen):
    command = [sys.executable, *python_flags, "-m", "nspeed", *map(str, args)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | (env or {}), **pipes | popen)


def run_and_list_imports(*args, env=None):
    """The command's stdout, and the top-level packages that it imported."""
    process = start_ns(*args, python_flags=("-X", "importtime"), env=env, text=True)
    stdout, stderr = process.communicate(timeout=120)
    timings = [line for line in stderr.splitlines() if line.startswith("import time:")]
    assert process.returncode == 0, [line for line in stderr.splitlines() if line not in timings]
    return stdout, {line.split("|")[-1].strip().split(".")[0] for line in timings}


def offline_hub(folder, repo, **revisions):
    """Lay checkpoints out as the hub's cache does, and return the environment in which only that cache is asked."""
    root = folder / f"models--{repo.replace('/', '--')}"
    (root / "refs").mkdir(parents=True)
    for number, (revision, checkpoint) in enumerate(revisions.items(), 1):
        commit = str(number) * 40
        (root / "refs" / revision).write_text(commit)
        shutil.copytree(checkpoint, root / "snapshots" / commit)
    return {"HF_HUB_CACHE": str(folder), "HF_HUB_OFFLINE": "1"}
