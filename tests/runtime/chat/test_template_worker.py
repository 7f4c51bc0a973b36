"""The process that renders chat templates starts in any host, is replaced if it dies, and ends with its host."""

import errno
import os
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nspeed.errors import Error, ModelFileError
from nspeed.runtime.chat import worker
from nspeed.utils.platform import child, macos
from nspeed.utils.platform.linux import named_numbers
from support.systems import linux_only, posix_only, windows_only

ECHO = "{{ messages[0] }}"
ENDLESS = "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}"


def rendered(text, template=ECHO):
    return worker.render_template(template, {"messages": [text]})


def pids():
    return [one.child.pid for one in worker._pool._workers if one.child]


@pytest.fixture(autouse=True)
def own_pool(monkeypatch):
    monkeypatch.setattr(worker, "_pool", worker._Pool())
    monkeypatch.setattr(worker, "has_one_cpu", lambda: False)
    yield
    for one in worker._pool._workers:
        one.stop()


def test_the_worker_that_starts_at_load_serves_every_model():
    worker.precompile(ECHO)
    started = pids()
    worker.precompile("other")
    assert (rendered("a\n\ud83d"), rendered("b", "other")) == ("a\n\ud83d", "other")
    assert len(started) == 1
    assert pids() == started


def test_a_template_that_ends_the_worker_at_load_fails_no_other(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(worker, "SECONDS", 0.05)
        worker.precompile("{{ 9 ** (9**9) }}")
    assert rendered("a") == "a"


def test_each_thread_gets_its_own_text():
    texts = [str(number) * 40_000 for number in range(40)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(rendered, texts)) == texts


def test_a_worker_that_was_killed_is_replaced():
    rendered("a")
    os.kill(*pids(), signal.SIGTERM)
    assert worker._pool._workers[-1].child.receive() is None
    assert rendered("b") == "b"


def test_a_death_during_a_rendering_is_an_error(monkeypatch):
    rendered("a")
    wait = child.wait_for_pipe
    with monkeypatch.context() as patch:
        patch.setattr(child, "wait_for_pipe", lambda pipe, _: os.kill(*pids(), signal.SIGTERM) or wait(pipe, 60))
        with pytest.raises(ModelFileError, match="crashed or was killed"):
            rendered("a", ENDLESS)
    assert rendered("b") == "b"


def test_ctrl_c_ends_the_rendering_and_leaves_no_stale_reply(monkeypatch):
    rendered("a")
    assert sys.platform == "win32" or os.getpgid(*pids()) != os.getpgid(0)
    with monkeypatch.context() as patch:
        patch.setattr(child, "wait_for_pipe", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        with pytest.raises(KeyboardInterrupt):
            rendered("b")
    assert not pids()
    assert rendered("c") == "c"


@posix_only
def test_a_forked_child_has_a_worker_of_its_own():
    rendered("a")
    parents = pids()
    if (pid := os.fork()) == 0:
        try:
            os._exit(int(rendered("child") != "child" or pids() == parents))
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    assert (rendered("b"), pids()) == ("b", parents)


@pytest.mark.parametrize(("name", "value"), [("frozen", True), ("executable", ""), ("executable", "/no/such/python")])
@posix_only
def test_a_host_without_an_interpreter_has_the_limits_too(monkeypatch, name, value):
    monkeypatch.setattr(sys, name, value, raising=False)
    worker.precompile(ECHO)
    assert not pids()
    assert rendered("a") == "a"
    with pytest.raises(ModelFileError, match="took more than"):
        rendered("a", "{{ 'x' * 10**9 }}")
    monkeypatch.setattr(worker, "SECONDS", 0.05)
    with pytest.raises(ModelFileError, match="ran for more than"):
        rendered("a", ENDLESS)


@windows_only
def test_a_frozen_app_that_cannot_fork_is_told_why(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(Error, match="has no Python interpreter"):
        rendered("a")


@linux_only
def test_the_host_stops_a_worker_that_the_system_lets_grow(monkeypatch):
    """As on macOS: the worker is told of no limit on memory, and only the host knows it."""
    request = worker._request
    monkeypatch.setattr(worker, "_request", lambda *given: request(*given[:2], given[2]._replace(memory=2 * 10**9)))
    monkeypatch.setattr(worker, "MEMORY", 32 * 10**6)
    monkeypatch.setattr(child, "NEEDS_WATCHING", True)
    monkeypatch.setattr(macos, "footprint", lambda pid: named_numbers(Path(f"/proc/{pid}/status")).get("VmRSS", 0))
    assert rendered("a", "{{ ('x' * 10**6) | length }}") == "1000000"
    with pytest.raises(ModelFileError, match="took more than 32 MB"):
        rendered(10**9, "{{ ('x' * messages[0]) | length }}")
    assert rendered("b") == "b"


def test_a_date_has_unpadded_fields_on_every_system():
    variables = {"messages": [], "fixed_date": "2026-03-07"}
    assert worker.render_template("{{ strftime_now('%B %-d, %d %%-d') }}", variables) == "March 7, 07 %-d"


@linux_only
def test_on_one_cpu_the_first_chat_forks_a_host_that_has_no_other_thread():
    program = """
import os, signal, threading
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from nspeed.runtime.chat import worker
signal.signal(signal.SIGTERM, lambda *_: None)
first = worker._pool._workers[-1]
def is_a_fork():
    assert worker.render_template("text", {"messages": []}) == "text"
    return open(f"/proc/{first.child.pid}/cmdline").read() == open("/proc/self/cmdline").read()
worker.precompile("text")
assert not first.child
assert is_a_fork()
os.kill(first.child.pid, signal.SIGTERM)
assert os.waitpid(first.child.pid, 0)[1] == signal.SIGTERM
threading.Thread(target=threading.Event().wait, daemon=True).start()
assert not is_a_fork()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


@posix_only
def test_a_system_that_allows_no_process_is_named(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EAGAIN, "No more processes")

    monkeypatch.setattr(os, "posix_spawn", refuse)
    monkeypatch.setattr(os, "fork", refuse)
    worker.precompile(ECHO)
    with pytest.raises(Error, match=r"Cannot start .* No more processes"):
        rendered("a")


@posix_only
def test_the_worker_holds_none_of_the_hosts_files():
    reader, writer = os.pipe()
    os.set_inheritable(writer, True)
    rendered("a")
    os.close(writer)
    os.set_blocking(reader, False)
    with os.fdopen(reader, "rb", buffering=0) as pipe:
        assert pipe.read() == b""


@linux_only
def test_the_worker_ends_with_a_host_that_is_killed(tmp_path):
    """The app has no guard around its main code, and runs once all the same."""
    (tmp_path / "app.py").write_text(
        "from nspeed.runtime.chat import worker\n"
        "print(worker.render_template('text', {'messages': []}), worker._pool._workers[-1].child.pid, flush=True)\n"
        "input()\n"
    )
    with subprocess.Popen([sys.executable, tmp_path / "app.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as app:
        text, pid = app.stdout.readline().split()
        ended = os.pidfd_open(int(pid))
        app.kill()
        assert (text, app.stdout.read()) == (b"text", b"")
    assert select.select([ended], [], [], 60)[0]
    os.close(ended)
