"""A real server on a free loopback port, in a thread of this process."""

import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import nspeed
from nspeed.serve.models import ModelEntry
from nspeed.serve.server import Server, listen, url
from nspeed.serve.service import Service
from nspeed.serve.settings import ServerSettings

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"extra_body": {"ignore_eos": True}}
# Plain HTTP needs no certificates, which take long to load.
PLAIN = {"verify": False, "trust_env": False, "timeout": 120}
# The client calls /v1/completions deprecated, at each use.
USES_COMPLETIONS = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")


@dataclass
class Served:
    model: nspeed.Model
    server: Server
    client: openai.OpenAI
    http: httpx.Client

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(model="tiny", messages=messages, **{"temperature": 0} | options)

    def complete(self, prompt="Once upon a time", **options):
        return self.client.completions.create(prompt=prompt, **{"model": "tiny", "temperature": 0} | options)

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        return sum(one.value for one in self.samples() if one.name == name and labels.items() <= one.labels.items())

    def sequences(self):
        return self.metric("nspeed_running_sequences") + self.metric("nspeed_waiting_sequences")

    def assert_no_page_is_held(self):
        wait_until(lambda: not self.sequences())
        self.model.reset_cache()
        assert self.model.engine.pages.pages_in_use == 0


@contextmanager
def serving(path, template=None, name="tiny", prompt_chunk=None, **settings):
    with nspeed.load(path, threads=1, prompt_chunk=prompt_chunk) as model:
        model.tokenizer.chat_template = template or model.tokenizer.chat_template
        with serving_models([ModelEntry(name, lambda: model)], **settings) as served:
            yield served


@contextmanager
def serving_models(entries, **settings):
    with listen("127.0.0.1", 0) as listener, closing(Service(entries, ServerSettings(**settings))) as service:
        server, key = Server(service), settings.get("api_key")
        thread = threading.Thread(target=server.run, args=([listener],))
        client = openai.OpenAI(
            base_url=f"{url(listener)}/v1",
            api_key=key or "none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(**PLAIN),
        )
        http = httpx.Client(base_url=url(listener), headers={"Authorization": f"Bearer {key}"}, **PLAIN)
        thread.start()
        try:
            with client, http:
                yield Served(service.models.loaded[0].model, server, client, http)
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def watched_steps(model, held=False):
    """Notes each step's feeds as (tokens before, new tokens). If `held`, a step runs only for a permit."""
    steps, permits, step = [], threading.Semaphore(0 if held else 10**9), model.engine.step

    def watched(feeds, **options):
        assert permits.acquire(timeout=120)
        steps.append([(feed.sequence.length, len(feed.token_ids)) for feed in feeds])
        return step(feeds, **options)

    model.engine.step = watched
    try:
        yield steps, permits
    finally:
        del model.engine.step
        permits.release(1)
