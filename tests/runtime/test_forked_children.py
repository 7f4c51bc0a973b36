"""Each test holds another thread at one place, and forks. The child must give the parent's tokens, or an error."""

import importlib
import os
import signal
import sys
import threading
import traceback
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import nspeed
from nspeed.compat import ModelServer
from nspeed.runtime.multimodal.inputs import MultimodalItem
from support.serving import serving, wait_until, watched_steps

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="The system cannot fork."),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning"),
]

PROMPT, SHORT = list(range(10, 50)), {"max_new_tokens": 4, "eos_token_id": []}


@contextmanager
def forked():
    """The body runs in both processes, and is told which is the child. The parent fails unless the child ends well."""
    if child := os.fork():
        yield False
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
        return
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(60)
    try:
        yield True
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
        os._exit(1)
    os._exit(0)


@contextmanager
def held(action):
    """Runs `action(pause)` in another thread, which stays in `pause` until the end of the block."""
    arrived, may_go = threading.Event(), threading.Event()

    def pause(*_):
        arrived.set()
        may_go.wait()

    thread = threading.Thread(target=action, args=(pause,))
    thread.start()
    try:
        assert arrived.wait(120)
        yield
    finally:
        may_go.set()
        thread.join()


def tokens(model):
    return model.generate(PROMPT, **SHORT).token_ids


@pytest.mark.parametrize("threads", [1, 2])
def test_in_the_middle_of_a_step_the_child_must_load_the_model_again(f32_file, threads):
    def step(pause):
        request = model.engine.decoder._request
        model.engine.decoder._request = lambda one: (pause(), request(one))[-1]
        found.append(tokens(model))

    with nspeed.load(f32_file, threads=threads) as model:
        found = [tokens(model)]
        with held(step), forked() as is_child:
            if is_child:
                for call in (tokens, lambda one: list(one.stream(PROMPT)), lambda one: one.logits(PROMPT)):
                    with pytest.raises(nspeed.Error, match=r"forked while .* Load the model again"):
                        call(model)
                model.close()
                assert tokens(nspeed.load(f32_file, threads=threads)) == found[0]
        assert found[1] == found[0]


def test_between_steps_the_child_works_whatever_else_was_held(model):
    def lead(pause):
        model.engine.step = lambda *inputs: (vars(model.engine).pop("step"), pause(), model.engine.step(*inputs))[-1]
        tokens(model)

    def lock(pause):
        with model.generator.scheduler._changed, model.media.recent._lock:
            pause()

    expected = tokens(model)
    with held(lead), held(lock), forked() as is_child:
        if is_child:
            assert tokens(model) == expected
            model.close()


def test_a_stream_goes_on_in_the_child_unless_another_thread_was_reading_it(model):
    def read(pause):
        streams.append(model.stream(PROMPT, logits_processor=[pause], **SHORT))
        list(streams[0])

    streams, own = [], model.stream(PROMPT, **SHORT)
    expected, first = model.generate(PROMPT, **SHORT).text, next(own)
    with held(read), forked() as is_child:
        assert first + "".join(own) == expected
        if is_child:
            with pytest.raises(nspeed.Error, match="reading this stream"):
                next(streams[0])
            streams[0].close()


def test_a_cached_property_that_was_being_computed():
    with held(lambda pause: MultimodalItem(None, SimpleNamespace(rows=pause)).rows), forked() as is_child:
        if is_child:
            assert MultimodalItem("seven", SimpleNamespace(rows=len)).rows == 5


def test_a_library_that_was_being_imported(tmp_path, monkeypatch):
    def load(pause):
        sys.modules["slow_library_hook"].pause = pause
        importlib.import_module("slow_library")

    (tmp_path / "slow_library.py").write_text("import slow_library_hook\nslow_library_hook.pause()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "slow_library_hook", SimpleNamespace())
    with held(load), forked() as is_child:
        if is_child:
            with pytest.raises(nspeed.Error, match="importing slow_library"):
                importlib.import_module("slow_library")
    del sys.modules["slow_library"]


def test_a_server_stays_with_the_parent(f32_file):
    def lock(pause):
        with server._scheduler_thread._changed, server._queries._lock:
            pause()

    replies = []
    with ModelServer("llama", lambda new, _: replies.extend(new), f32_file, max_new_tokens=2, threads=1) as server:
        server.issueQuery(0, PROMPT)
        with held(lock), forked() as is_child:
            if is_child:
                for call in (server.Empty, lambda: server.issueQuery(1, PROMPT)):
                    with pytest.raises(nspeed.Error, match="runs the server"):
                        call()
                server.close()
        wait_until(server.Empty)
    assert [reply.id for reply in replies] == [0]


def test_the_child_of_an_http_server_can_use_the_model_and_close_the_service(f32_file):
    with serving(f32_file) as served:
        expected, step = tokens(served.model), served.model.engine.step
        with watched_steps(served.model, held=True) as (_, permits):
            body = {"prompt": PROMPT, "max_tokens": 2, "stream": True}
            with served.http.stream("POST", "/v1/completions", json=body) as response:
                wait_until(lambda: served.model.generator.scheduler._leader)
                with forked() as is_child:
                    if is_child:
                        served.model.engine.step = step
                        assert tokens(served.model) == expected
                        served.server._service.close()
                permits.release(10)
                assert response.read().endswith(b"[DONE]\n\n")


@pytest.mark.parametrize("threads", [1, 2])
def test_an_export_works_in_a_child_only_without_threads(f32_file, tmp_path, threads):
    with nspeed.load(nspeed.export_onnx(f32_file, tmp_path / "onnx"), threads=threads) as model:
        expected = tokens(model)
        with forked() as is_child:
            if is_child and threads > 1:
                with pytest.raises(nspeed.Error, match="ONNX Runtime"):
                    tokens(model)
            else:
                assert tokens(model) == expected
            model.close()
