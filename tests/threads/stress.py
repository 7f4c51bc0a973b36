"""Many callers on models with many threads, for check.sh. Each call must give what it gives alone on one thread."""

import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import numpy as np
from fuzz.drafts import Stored
from fuzz.seed_graphs import BLANK, BOUNDARY, LEADER, OPENER, VOCABULARY, own_model

import nspeed
from nspeed import ir
from nspeed.formats.gguf.tokenizer_keys import TOKENS
from nspeed.runtime.generate import Generation
from nspeed.runtime.scheduler_thread import SchedulerThread, ServedJob

THREADS = 4
WANTED = {"attention", "conv", "cross_attention", "delta_rule", "experts", "head_linear", "scan", "ssd"}
LENGTHS = [1, 3, 40, 270]  # The last has two spans of attention.
MODES = [{}, {"do_sample": True, "seed": 1, "num_return_sequences": 2}, {"num_beams": 3}]
ALWAYS = {"max_new_tokens": 4, "eos_token_id": [], "logprobs": True}


def outcome(result):
    return [(one.token_ids, one.logprobs) for one in result.sequences]


def from_many_threads(model, calls):
    with ThreadPoolExecutor(len(calls)) as callers:
        return list(callers.map(lambda call: outcome(model.generate(call[0], **call[1], **ALWAYS)), calls))


def through_the_scheduler(model, prompts):
    jobs, ended = (
        [ServedJob(Generation(model.generator.prepare(ALWAYS), prompt)) for prompt in prompts],
        threading.Event(),
    )
    thread = SchedulerThread(model, lambda _: all(job.ended for job in jobs) and ended.set(), most_running=3)
    thread.submit(jobs)
    assert ended.wait(600)
    thread.close()
    return [job.result.token_ids for job in jobs]


def close_under_the_callers(model, prompt):
    started = threading.Event()

    def call_for_ever():
        while True:
            model.generate(prompt, logits_processor=lambda ids, logits: started.set(), **ALWAYS)

    with ThreadPoolExecutor(3) as callers:
        futures = [callers.submit(call_for_ever) for _ in range(3)]
        assert started.wait(600)
        model.close()
    assert all("closed" in str(future.exception()) for future in futures)


def stress(rng, path):
    """Whether it has run. Some of the random models read no text, and some have logits that overflow."""
    try:
        with nspeed.load(path, threads=1, prompt_chunk=64) as alone:
            start = [LEADER, LEADER, BLANK, BOUNDARY, OPENER] if alone.engine.decoder.attention_mask else []
            prompts = [start + rng.choices(range(LEADER + 1, VOCABULARY), k=length) for length in LENGTHS]
            calls = [(prompt, {}) for prompt in prompts] + [(rng.choice(prompts[:-1]), mode) for mode in MODES]
            expected = [outcome(alone.generate(prompt, **mode, **ALWAYS)) for prompt, mode in calls]
    except nspeed.ModelFileError:
        return False
    with nspeed.load(path, threads=THREADS, prompt_chunk=64) as model:
        assert from_many_threads(model, calls) == expected, path.name
        time.sleep(0.01)  # The workers fall asleep.
        assert through_the_scheduler(model, prompts[:-1]) == [one[0][0] for one in expected[: len(prompts) - 1]], (
            path.name
        )
        close_under_the_callers(model, prompts[1])
    return True


def write_model(rng, path):
    """One of the fuzzer's, made fit for long generations. It returns the decoder's ops, if it has one."""
    draft = own_model(rng)
    draft.metadata[TOKENS] = [str(token) for token in range(VOCABULARY)]
    decoder = ir.from_json(draft.metadata[ir.GRAPH_KEY]).decoder
    nodes = decoder.nodes if decoder else ()
    for name in (node.weights["rates"] for node in nodes if "rates" in node.weights):
        draft.tensors[name] = Stored.of(np.full(draft.tensors[name].shape, -1, np.float32))  # A state must decay.
    draft.write(path)
    return {node.op for node in nodes}


def main(count=24):
    sys.setswitchinterval(1e-4)
    ops, models = set(), 0
    with tempfile.TemporaryDirectory() as folder:
        # Few seeds give a recurrent model, and many of those overflow. So later seeds run if they have a missing op.
        for number in range(count + 1000):
            if number >= count and ops >= WANTED:
                break
            rng, path = Random(number), Path(folder, f"{number}.gguf")
            used = write_model(rng, path)
            if used and (number < count or used & WANTED - ops) and stress(rng, path):
                ops, models = ops | used, models + 1
    assert ops >= WANTED, "too few models ran"
    print(f"No race in {models} models, with the ops {', '.join(sorted(ops))}.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
