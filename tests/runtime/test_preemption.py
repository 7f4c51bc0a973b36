"""A sequence that gives up its pages goes on as if it had not, whatever else its model keeps for it."""

import numpy as np
import pytest

import nspeed
from nspeed.runtime.generate import Generation
from nspeed.runtime.scheduler_thread import SchedulerThread, ServedJob
from support.generation import assert_no_page_is_held
from support.models.checkpoints import SIZES, tiny_checkpoint
from support.models.encoder_decoders import write_t5
from support.models.hybrids import write_jamba
from support.serving import wait_until

WINDOWS = {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}


def write_windowed(folder):
    return tiny_checkpoint(folder, "qwen2", **SIZES["llama"], **WINDOWS)


def write_long_rope(folder):
    pairs = SIZES["llama"]["hidden_size"] // SIZES["llama"]["num_attention_heads"] // 2
    scaling = {"type": "longrope", "short_factor": [1.0] * pairs, "long_factor": [8.0] * pairs}
    return tiny_checkpoint(folder, rope_scaling=scaling, original_max_position_embeddings=36)


def write_dynamic_rope(folder):
    return tiny_checkpoint(folder, rope_scaling={"type": "dynamic", "factor": 4.0}, max_position_embeddings=90)


@pytest.mark.parametrize("repeats", [False, True])  # Then tokens are guessed, some rightly and some not.
@pytest.mark.parametrize("write", [write_windowed, write_jamba, write_t5, write_long_rope, write_dynamic_rope])
def test_jobs_that_take_turns_in_a_small_cache_give_their_lone_tokens(tmp_path, write, repeats):
    prompts = [np.random.default_rng(count).integers(8, 256, count).tolist() for count in (3, 30, 17, 40)]
    options = {"max_new_tokens": 80, "eos_token_id": [], "do_sample": True, "seed": 0, "logprobs": True}
    if repeats:
        options["sequence_bias"] = [
            [[20], 20.0],
            [[20, 21], 40.0],
            [[21, 22], 40.0],
            [[22, 20], 20.0],
            [[22, 23], 40.0],
        ]
    with nspeed.load(nspeed.convert_model(write(tmp_path), tmp_path / "f32.gguf"), threads=1, prompt_chunk=20) as model:
        expected = [model.generate(prompt, draft="off", **options) for prompt in prompts]
        model.reset_cache()
        # Five pages, and the recurrent states of the longest job and of one that has just begun.
        held, states = [], model.engine.states
        most = 5 + ((states.bytes_for(120) + states.bytes_for(0)) // model.engine.pages.page_bytes if states else 0)
        thread = SchedulerThread(model, lambda jobs: held.append(model.engine.pages_in_use), 4, most_pages=most)
        jobs = [ServedJob(Generation(model.generator.prepare(options), prompt)) for prompt in prompts]
        thread.submit(jobs)
        wait_until(lambda: not thread.load)
        thread.close()
        assert [job.error for job in jobs] == [None] * len(jobs)
        outcomes = [(job.result.token_ids, job.result.logprobs) for job in jobs]
        assert outcomes == [(one.token_ids, one.logprobs) for one in expected]
        assert not repeats or all(job.result.timings.accepted_tokens for job in jobs)
        assert thread.batch.preemptions > 1
        assert max(held) <= most
        assert_no_page_is_held(model)


def test_a_job_that_fails_as_it_ends_leaves_the_others_running(tmp_path):
    def failing(job):
        try:
            yield from job
        finally:
            raise MemoryError

    with nspeed.load(nspeed.convert_model(tiny_checkpoint(tmp_path), tmp_path / "f32.gguf"), threads=1) as model:
        context = model.generator.prepare({"max_new_tokens": 4, "eos_token_id": []})
        first = Generation(context, [5, 6])
        left, other = ServedJob(first, failing(first.job())), ServedJob(Generation(context, [7, 8]))
        thread = SchedulerThread(model, lambda jobs: setattr(left, "cancelled", True), 2)
        thread.submit([left, other])
        wait_until(lambda: not thread.load)
        thread.close()
        assert isinstance(left.error, MemoryError)
        assert len(other.result.token_ids) == 4
        assert_no_page_is_held(model)
