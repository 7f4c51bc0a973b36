"""A sequence that gives up its pages goes on as if it had not, whatever else its model keeps for it."""

import numpy as np
import pytest

import nspeed
from nspeed.runtime.batcher import Batcher, Task
from nspeed.runtime.generate import Generation
from support.checkpoints import SIZES, tiny_checkpoint
from support.encoder_decoders import write_t5
from support.generation import assert_no_page_is_held
from support.hybrids import write_jamba
from support.serving import wait_until

WINDOWS = {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}


def write_windowed(folder):
    return tiny_checkpoint(folder, "qwen2", **SIZES["llama"], **WINDOWS)


def write_long_rope(folder):
    pairs = SIZES["llama"]["hidden_size"] // SIZES["llama"]["num_attention_heads"] // 2
    scaling = {"type": "longrope", "short_factor": [1.0] * pairs, "long_factor": [8.0] * pairs}
    return tiny_checkpoint(folder, rope_scaling=scaling, original_max_position_embeddings=36)


@pytest.mark.parametrize("write", [write_windowed, write_jamba, write_t5, write_long_rope])
def test_tasks_that_take_turns_in_a_small_cache_give_their_lone_tokens(tmp_path, write):
    prompts = [np.random.default_rng(count).integers(8, 256, count).tolist() for count in (3, 30, 17, 40)]
    options = {"max_new_tokens": 80, "eos_token_id": [], "do_sample": True, "seed": 0}
    with nspeed.load(nspeed.convert_model(write(tmp_path), tmp_path / "f32.gguf"), threads=1, prompt_chunk=20) as model:
        expected = [model.generate(prompt, **options).token_ids for prompt in prompts]
        model.reset_cache()
        held = []
        batcher = Batcher(model, lambda tasks: held.append(model.engine.pages.whole_pages_in_use), 4, most_pages=5)
        tasks = [Task(Generation(model.prepare(options), prompt)) for prompt in prompts]
        batcher.submit(tasks)
        wait_until(lambda: not batcher.load)
        batcher.close()
        assert [task.result.token_ids for task in tasks] == expected
        assert batcher.pauses > 1
        assert max(held) <= 5
        assert_no_page_is_held(model)


def test_a_task_that_fails_as_it_ends_leaves_the_others_running(tmp_path):
    def failing(job):
        try:
            yield from job
        finally:
            raise MemoryError

    with nspeed.load(nspeed.convert_model(tiny_checkpoint(tmp_path), tmp_path / "f32.gguf"), threads=1) as model:
        call = model.prepare({"max_new_tokens": 4, "eos_token_id": []})
        first = Generation(call, [5, 6])
        left, other = Task(first, failing(first.job())), Task(Generation(call, [7, 8]))
        batcher = Batcher(model, lambda tasks: setattr(left, "cancelled", True), 2)
        batcher.submit([left, other])
        wait_until(lambda: not batcher.load)
        batcher.close()
        assert isinstance(left.error, MemoryError)
        assert len(other.result.token_ids) == 4
        assert_no_page_is_held(model)
