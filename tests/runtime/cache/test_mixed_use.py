"""Whatever else a model is doing, and however little cache it has, each call gets the bits of a fresh model."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from random import Random

import pytest

import nspeed
from nspeed.runtime.cache import prefix_cache
from nspeed.runtime.generate import Generation
from nspeed.runtime.scheduler_thread import SchedulerThread, ServedJob
from support.generation import assert_no_page_is_held
from support.models.checkpoints import SIZES, tiny_checkpoint
from support.models.gated_delta import write_text
from support.models.mamba2 import write_nemotron
from support.serving import wait_until

CONTEXT = 400
TEXT = Random(0).choices(range(8, 256), k=60) * 7  # It repeats, so that a lookup has guesses.
WINDOWS = {"use_sliding_window": True, "sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
WRITERS = {
    "delta rule": write_text,
    "mamba-2": write_nemotron,
    "windowed": lambda folder: tiny_checkpoint(folder, "qwen2", **SIZES["llama"] | WINDOWS),
}
SEARCHES = [{}, {"draft": "lookup"}, {"do_sample": True, "seed": 1}, {"keep": 9}, {"keep": 290, "draft": "lookup"}]
FORKING = [{"num_beams": 3}, {"do_sample": True, "seed": 2, "num_return_sequences": 2}, {"num_beams": 2, "keep": 40}]


@pytest.fixture(scope="module", params=WRITERS)
def path(request, tmp_path_factory):
    folder = WRITERS[request.param](tmp_path_factory.mktemp("mixed"))
    return nspeed.convert_model(folder, folder / "f32.gguf")


@pytest.fixture(scope="module")
def fresh(path):
    with nspeed.load(path, threads=1, context_length=CONTEXT, prefix_cache=False) as model:
        if model.engine.states:
            model.engine.states.in_place = False
        yield model


def next_call(random, texts, searches):
    """A prompt that goes on from an earlier text or leaves it, and options. With `keep`, the context shifts."""
    text, count, search = random.choice(texts), random.choice([1, 6, 25]), random.choice(searches)
    prompt = text[: len(text) - random.choice([0, 0, 1, 5, 12, 45])][:330] + TEXT[: random.choice([1, 2, 9, 40])]
    if "keep" in search:
        prompt = (prompt + TEXT)[: CONTEXT - 4]
    return prompt, {"max_new_tokens": count, "min_new_tokens": count, "logprobs": True, **search}


def bits(result):
    return [(one.token_ids, one.logprobs) for one in result.sequences]


def assert_as_fresh(fresh, calls):
    for prompt, options, result in calls:
        assert bits(result) == bits(fresh.generate(prompt, **options | {"draft": "off"})), (len(prompt), options)


@pytest.mark.parametrize("seed", range(2))
def test_threads_batches_beams_drafts_and_dropped_streams(path, fresh, seed, tmp_path, monkeypatch, eager_guesses):
    monkeypatch.setattr(prefix_cache, "_DEFAULT_BYTES", 40 * fresh.engine.pages.page_bytes)
    settings = {"threads": 1, "context_length": CONTEXT, "prompt_chunk": 48}

    def caller(number):
        random, texts, calls = Random(3 * seed + number), [TEXT[:50], TEXT[3:270]], []
        for _ in range(8):
            prompt, options = next_call(random, texts, SEARCHES)
            with closing(model.stream(prompt, **options)) as dropped:
                list(islice(dropped, random.randrange(3)))
            prompt, options = next_call(random, texts, [*SEARCHES, *FORKING, {"draft": draft}, {"draft": model}])
            prompts = [prompt, prompt[:-7] + TEXT[:2], prompt][: random.randint(1, 3)]
            for one, result in zip(prompts, model.generate(prompts, **options), strict=True):
                calls.append((one, options, result))
                texts.append(one + result.token_ids)
        return calls

    with (
        nspeed.load(path, **settings, prompt_cache=tmp_path if seed % 2 else None) as model,
        nspeed.load(path, **settings, memory_dtype="fp8_e5m2") as draft,
        ThreadPoolExecutor(3) as pool,
    ):
        for calls in list(pool.map(caller, range(3))):
            assert_as_fresh(fresh, calls)
        assert_no_page_is_held(model)
        assert model.engine.pages_in_use == 0


@pytest.mark.parametrize("seed", range(2))
def test_preempted_and_cancelled_jobs_stay_within_the_limit(path, fresh, seed, tmp_path):
    random, chance, texts, made = Random(seed), Random(seed), [TEXT[:50], TEXT[3:160]], []
    folder = tmp_path if seed % 2 else None
    with nspeed.load(path, threads=1, context_length=CONTEXT, prompt_chunk=48, prompt_cache=folder) as model:
        engine = model.engine
        most_pages = int(engine.pages_for(CONTEXT)) + 4

        def report(jobs):
            made.append(engine.pages.bytes_made + (engine.states.bytes_made if engine.states else 0))
            for job in jobs:
                job.cancelled |= chance.random() < 0.01

        with closing(SchedulerThread(model, report, 8, most_pages)) as thread:
            for _ in range(3):
                calls = [next_call(random, texts, SEARCHES[:3]) for _ in range(6)]
                for prompt, options in calls:
                    options["max_new_tokens"] = options["min_new_tokens"] = min(90, CONTEXT - len(prompt))
                jobs = [ServedJob(Generation(model.generator.prepare(options), prompt)) for prompt, options in calls]
                thread.submit(jobs)
                wait_until(lambda: not thread.load)
                assert not any(job.error for job in jobs)
                done = [(*call, job.result) for call, job in zip(calls, jobs, strict=True) if job.result]
                assert_as_fresh(fresh, done)
                texts += [prompt + result.token_ids for prompt, _, result in done]
            assert thread.batch.preemptions
        assert max(made) <= most_pages * engine.pages.page_bytes
        assert_no_page_is_held(model)
        assert engine.pages_in_use == 0
