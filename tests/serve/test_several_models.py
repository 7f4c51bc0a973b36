import gc
import logging
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import nspeed
from nspeed.runtime.memory import MemoryBudget
from nspeed.serve import models, transport
from nspeed.serve.models import model_entry
from support.models.checkpoints import tiny_checkpoint
from support.serving import ENDLESS, USES_COMPLETIONS, serving_models, wait_until, watched_steps

pytestmark = USES_COMPLETIONS

CACHE_MB = 1


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folders = {name: tiny_checkpoint(tmp_path_factory.mktemp(name), seed=seed) for seed, name in enumerate("abc")}
    return {name: nspeed.convert_model(folder, folder / f"{name}.gguf") for name, folder in folders.items()}


@pytest.fixture
def room(files, monkeypatch):
    """Sets how many of the models the machine's memory holds."""

    def room(count):
        nbytes = int((count + 0.5) * files["a"].stat().st_size + CACHE_MB * 1e6)
        monkeypatch.setattr(models, "free_memory", lambda physical: MemoryBudget(nbytes, "this machine"))

    return room


def serve(files):
    entries = [model_entry(name, str(path), {"threads": 1}) for name, path in files.items()]
    return serving_models(entries, cache_mb=CACHE_MB)


@pytest.fixture
def served(files):
    with serve(files) as running:
        yield running


def loaded(served):
    return "".join(card.id for card in served.client.models.list() if card.loaded)


def after(served, names):
    for name in names:
        served.complete(model=name, max_tokens=1)
    return loaded(served)


def test_each_model_is_loaded_on_demand_and_answers_as_it_does_alone(served, files, room):
    room(3)
    assert loaded(served) == "a"
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda name: served.complete("Hi", model=name), "abcabc"))
    for reply, name in zip(replies, "abcabc", strict=True):
        with nspeed.load(files[name], threads=1) as model:
            assert (reply.model, reply.choices[0].text) == (name, model.generate("Hi", max_new_tokens=16).text)
    assert (loaded(served), served.metric("nspeed_loaded_models")) == ("abc", 3)
    assert served.http.post("/v1/completions", json={"prompt": "Hi"}).json()["model"] == "a"
    with pytest.raises(openai.NotFoundError, match="'a', 'b', 'c'"):
        served.complete(model=str(files["b"]))


def test_the_least_recently_used_model_makes_room_and_is_freed(served, room, caplog):
    room(2)
    caplog.set_level(logging.INFO, "nspeed")
    assert after(served, "ba") == "ab"
    second = weakref.ref(served.server._service.models.slots["b"].loaded.model)
    assert [after(served, name) for name in "cb"] == ["ac", "bc"]
    assert served.metric("nspeed_steps_total") == 4
    assert caplog.messages[-2:] == [f"Unloading {name}, since memory is short." for name in "ba"]
    gc.collect()
    assert second() is None
    room(1)  # As if another program had taken memory.
    assert after(served, "c") == "c"
    room(0)
    assert after(served, "a") == "a"


def test_an_idle_model_leaves_before_a_busy_one(served, room):
    room(2)
    with ThreadPoolExecutor() as pool, watched_steps(served.model, held=True):
        pool.submit(served.complete, model="a")
        wait_until(served.sequences)
        assert after(served, "bc") == "ac"


def test_a_load_waits_for_a_busy_model_which_takes_no_more_requests(served, room, monkeypatch):
    room(1)
    monkeypatch.setattr(transport, "KEEP_ALIVE_SECONDS", 0.01)
    slot = served.server._service.models.slots["a"]
    with ThreadPoolExecutor() as pool, watched_steps(served.model, held=True) as (steps, permits):
        first = pool.submit(served.complete, model="a", max_tokens=5, **ENDLESS)
        wait_until(served.sequences)
        body = {"model": "b", "prompt": "Hi", "stream": True}
        with served.http.stream("POST", "/v1/completions", json=body):
            wait_until(lambda: slot.leaving)
        wait_until(lambda: not slot.leaving)  # That client has hung up.
        with served.http.stream("POST", "/v1/completions", json=body) as second:
            lines = second.iter_lines()
            assert ": keep-alive" in lines
            wait_until(lambda: slot.leaving)
            third = served.complete(model="a", max_tokens=5, stream=True)
            permits.release(100)
            assert list(lines)[-2] == "data: [DONE]"
        assert "".join(chunk.choices[0].text for chunk in third) == first.result().choices[0].text
        assert len(steps) == 5


def test_a_model_that_cannot_be_loaded_fails_only_its_requests(files, tmp_path, caplog):
    copy = shutil.copy(files["b"], tmp_path / "b.gguf")
    with serve(files | {"b": copy}) as served:
        copy.rename(moved := tmp_path / "moved")
        with pytest.raises(openai.InternalServerError, match="cannot be loaded") as caught:
            served.complete(model="b")
        assert str(tmp_path) in caplog.text
        assert str(tmp_path) not in caught.value.message
        moved.rename(copy)
        assert after(served, "ab") == "ab"
