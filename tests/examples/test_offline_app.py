"""The app's wheel, with a real model and under strace, is tried by .ci/packages."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nspeed

ROOT = Path(__file__).parents[2]
MODEL = ROOT / "tests/released/v1-int4.gguf"
# Making a socket and looking a name up are both audited. Exiting leaves no library a chance to catch the refusal.
WATCHED = """
import os, sys
sys.addaudithook(lambda event, args: event.startswith("socket.") and os._exit(99))
sys.path.insert(0, sys.argv.pop(1))
import ask
ask.main()
"""


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(ROOT / "examples/offline_app/ask", tmp_path / "ask", ignore=shutil.ignore_patterns("*.gguf"))


def ask(package, *words):
    command = [sys.executable, "-X", "utf8", "-c", WATCHED, package.parent, *words]
    return subprocess.run(command, capture_output=True)


def test_the_app_answers_from_its_own_model_and_opens_no_socket(package):
    shutil.copy(MODEL, package / "model.gguf")
    done = ask(package, "Hello", "fox")
    with nspeed.load(MODEL) as model:
        expected = model.generate([{"role": "user", "content": "Hello fox"}], max_new_tokens=128).text
    assert expected
    assert (done.returncode, done.stdout.decode(), done.stderr) == (0, f"{expected}\n", b"")


def test_a_missing_model_is_not_looked_for_on_the_hub(package):
    done = ask(package, "Hello")
    assert (done.returncode, done.stdout) == (1, b"")
    assert done.stderr.startswith(b"ask: ") and b"model.gguf does not exist" in done.stderr


def test_the_watch_sees_a_socket(package):
    (package / "__init__.py").write_text("import socket\nmain = socket.socketpair")
    assert ask(package).returncode == 99
