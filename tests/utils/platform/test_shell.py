"""The commands as a shell starts them: their paths, arguments, pipes and signals."""

import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import click
import pytest

import nspeed
from nspeed.cli.common import Command
from nspeed.utils.platform import shell
from support.commands import ns_json, ns_ok, start_ns
from support.models.checkpoints import CHAT_TEMPLATE, TRAINING_TEXT, numpy_llama
from support.systems import posix_only, windows_only

MODEL = Path(__file__).parents[2] / "released/v1-int4.gguf"
TEXT = "Grüße, мир\n人人 🦊"
NARROW = [{"PYTHONIOENCODING": "cp1252"}, {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}]


def test_every_path_may_have_spaces_and_other_scripts(tmp_path, monkeypatch):
    folder = tmp_path / "Мои модели [1] 🦊"
    monkeypatch.setenv("NSPEED_CACHE", str(folder / "кэш 1"))
    source, exact, small = numpy_llama(folder / "小 llama"), folder / "全 部.gguf", folder / "é 4.gguf"
    (text := folder / "текст 1.txt").write_bytes(TRAINING_TEXT.encode())
    ns_ok("convert", source, "--outfile", exact, "-t", 1)
    calibration = ["--method", "gptq", "--calib", text, "--calib_iters", 1, "--calib_len", 16]
    ns_ok("quantize", exact, "-o", small, "--weight_dtype", "int8", *calibration, "-t", 1)
    run = ["--chat", "-f", text, "-n", 4, "-t", 1, "--prompt_cache", folder / "подсказки 1"]
    replies = [ns_json("run", "-m", model, *run)["results"][0]["token_ids"] for model in (exact, source)]
    assert replies[0] == replies[1]
    ns_ok("run", "-m", small, *run, "-o", results := folder / "结果 1.jsonl")
    assert json.loads(results.read_bytes())["input"] == {"prompt": TRAINING_TEXT}
    ns_ok("rm", source)
    assert not list((folder / "кэш 1").iterdir())
    assert not list(folder.glob("*nspeed-*"))


@pytest.mark.parametrize("env", NARROW, ids=["cp1252", "C"])
def test_pipes_carry_utf8_whatever_the_locale(env):
    with nspeed.load(MODEL, threads=1) as model:
        reply = model.generate(TEXT, max_new_tokens=40, do_sample=False).text
    assert not reply.isascii()
    process = start_ns("run", "-m", MODEL, "-n", 40, "-t", 1, env=env, stdin=subprocess.PIPE)
    assert process.communicate(TEXT.encode(), timeout=120)[0] == f"{reply}\n".encode()


def test_even_a_usage_error_is_utf8():
    process = start_ns("人人", env=NARROW[0])
    assert "人人".encode() in process.communicate(timeout=120)[1]


def test_a_terminal_gets_escapes_for_the_characters_that_it_lacks(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "latin-1")
    monkeypatch.setattr(shell, "is_terminal", lambda _: True)
    monkeypatch.setattr(sys, "stdout", terminal)
    shell.prepare_streams()
    print("é人", end="", flush=True)
    assert terminal.buffer.getvalue() == b"\xe9\\u4eba"


def test_arguments_arrive_as_they_were_typed(monkeypatch):
    words = ["*", "~", "%PATH%", "$PATH"]
    monkeypatch.setattr(sys, "argv", ["echo", *words])
    echo = click.command(cls=Command)(click.argument("given", nargs=-1)(lambda given: given))
    assert list(echo.main(standalone_mode=False)) == words


def test_a_reader_that_leaves_ends_the_command_quietly():
    with start_ns("run", "-m", MODEL, "-n", 4, "-t", 1, stdin=subprocess.PIPE) as process:
        process.stdout.close()
        process.stdin.write(b"Once")
        process.stdin.close()
        assert b"Error" not in process.stderr.read()
        assert process.wait(timeout=120) == 141


# On Windows, a test can send Ctrl-C only to a whole console. So the command raises it in a thread, as the system does.
SIGNALLED = """
import signal, sys, threading, time
from pathlib import Path
from nspeed.cli.main import main

def send():
    while not Path(sys.argv[1]).exists():
        time.sleep(0.05)
    time.sleep(0.2)
    if sys.platform == "win32":
        signal.raise_signal(int(sys.argv[2]))
    else:
        signal.pthread_kill(threading.main_thread().ident, int(sys.argv[2]))

signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=send, daemon=True).start()
main(sys.argv[3:])
"""


@pytest.mark.parametrize("number", [signal.SIGINT, shell.ending_signals()[-1]])
def test_a_signal_ends_the_wait_for_a_silent_pipe(tmp_path, number):
    (template := tmp_path / "chat.jinja").write_bytes(CHAT_TEMPLATE.encode())
    run = ["run", "-m", MODEL, "-i", "-n", 2, "-t", 1, "--chat_template", template]
    command = map(str, [sys.executable, "-c", SIGNALLED, tmp_path / "now", int(number), *run])
    with subprocess.Popen(list(command), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(b"Hello\n")
        process.stdin.flush()
        assert process.stdout.readline()
        (tmp_path / "now").touch()
        assert process.wait(timeout=60) == 128 + number


@posix_only
def test_a_command_under_nohup_outlives_its_terminal():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert signal.SIGHUP not in shell.ending_signals()
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_conversation_can_be_typed_without_the_line_editor(tmp_path, monkeypatch):
    """As on Windows, when the replies are redirected."""
    (template := tmp_path / "chat.jinja").write_bytes(CHAT_TEMPLATE.encode())
    run = ["run", "-m", MODEL, "-i", "-n", 4, "-t", 1, "--chat_template", template]
    piped = ns_ok(*run, input="Hello\nfox\n")
    monkeypatch.setattr("nspeed.cli.run.interactive.is_terminal", lambda _: True)
    monkeypatch.setattr("nspeed.cli.run.interactive.can_edit_lines", lambda: False)
    typed = ns_ok(*run, input="Hello\nfox\n")
    assert (typed.stdout, typed.stderr.count("> ")) == (piped.stdout, 3)


def test_the_null_device_is_no_terminal():
    with Path(os.devnull).open(encoding="utf-8") as null:
        assert not shell.is_terminal(null)


def test_a_printed_command_can_be_pasted(tmp_path):
    words = ["plain", "my models", "onnx>=1.18", ".[serve]", "a&b", "C:\\my models\\"]
    (script := tmp_path / "echo.py").write_bytes(b"import sys; print(sys.argv[1:])")
    line = " ".join(map(shell.quoted, [sys.executable, script, *words]))
    assert subprocess.check_output(line, shell=True, text=True).strip() == str(words)


@windows_only
def test_mpi_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setenv("PMI_RANK", "0")
    with pytest.raises(nspeed.Error, match="MPI ranks on Windows"):
        nspeed.run_parallel(print)
