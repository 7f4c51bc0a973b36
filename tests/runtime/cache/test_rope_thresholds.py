"""Where RoPE depends on the length, a reply is still the same however its tokens were run.

For long RoPE, the oracle is transformers without a cache. For dynamic RoPE, it is transformers with one.
"""

import numpy as np
import pytest
import torch

import nspeed
from nspeed.convert.verification.verify import verify
from nspeed.runtime.generate import Generation
from nspeed.runtime.scheduler_thread import SchedulerThread, ServedJob
from support import rank_jobs
from support.conversion import edit_config
from support.generation import assert_beams_match, assert_no_page_is_held
from support.models import multimodal
from support.models.checkpoints import SIZES, reference_model, tiny_checkpoint
from support.models.vision import picture
from support.ranks import job_on_ranks
from support.serving import USES_COMPLETIONS, serving, wait_until, watched_steps

THRESHOLD = 72
TOKENS = np.random.default_rng(0).integers(3, 320, 120).tolist()
PROMPT = TOKENS[:66]
REPLY = {"max_new_tokens": 14, "eos_token_id": []}
LONG = {
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [1.0 + 3 * i for i in range(8)]},
    "original_max_position_embeddings": THRESHOLD,
}
DYNAMIC = {"rope_scaling": {"type": "dynamic", "factor": 8.0}, "max_position_embeddings": THRESHOLD}


class Case:
    def __init__(self, folder, cached, model_type="llama", **config):
        self.folder, self._cached = tiny_checkpoint(folder, model_type, **config), cached
        self.file = nspeed.convert_model(self.folder, folder / "f32.gguf")
        self.reference = reference_model(self.folder)

    def load(self, **options):
        return nspeed.load(self.file, threads=1, **options)

    @torch.no_grad()
    def assert_greedy(self, result):
        prompt, tokens = result.prompt_token_ids, result.token_ids
        self.reference(torch.tensor([[1]]))  # Only a short input resets transformers' dynamic frequencies.
        rows, cache = [], {}
        for count in range(len(tokens)):
            ids = tokens[count - 1 : count] if cache else prompt + tokens[:count]
            output = self.reference(torch.tensor([ids]), use_cache=self._cached, **cache)
            rows.append(output.logits[0, -1].log_softmax(0))
            cache = {key: value for key, value in output.items() if key != "logits"}
        best = torch.stack(rows).max(1)
        assert tokens == best.indices.tolist()
        np.testing.assert_allclose(result.logprobs, best.values, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("long"), False, **LONG)


@pytest.fixture(scope="module")
def dynamic(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("dynamic"), True, **DYNAMIC)


@pytest.fixture(params=["long", "dynamic"])
def case(request):
    return request.getfixturevalue(request.param)


def greedy(model, prompt, **options):
    return model.generate(prompt, logprobs=True, **REPLY | options)


@pytest.mark.parametrize("chunk", [7, 512])
def test_a_batch_of_prompts_around_the_threshold(case, chunk):
    prompts = [TOKENS[:length] for length in (59, 60, THRESHOLD - 1, THRESHOLD, THRESHOLD + 1, 100)]
    with case.load(prompt_chunk=chunk) as model:
        for result in greedy(model, prompts):
            case.assert_greedy(result)
        assert_no_page_is_held(model)


def test_a_prefix_serves_only_prompts_with_its_frequencies(case, dynamic):
    with case.load() as model, case.load(prefix_cache=False) as fresh:
        crossed = PROMPT + greedy(model, PROMPT).token_ids
        prompts = [PROMPT[:65], [*crossed, 5], [*crossed, 5], [*crossed, 5, 6], crossed[:THRESHOLD]]
        results = [greedy(model, prompt) for prompt in prompts]
        assert [one.logprobs for one in results] == [greedy(fresh, prompt).logprobs for prompt in prompts]
    expected = [64, 0, 80, 0, 71] if case is dynamic else [64, 79, 80, 81, 64]
    assert [one.timings.reused_tokens for one in results] == expected


@pytest.mark.parametrize("length", [64, 67, 70, 71])
def test_guesses_change_no_bit(case, length, eager_guesses):
    with case.load() as model, case.load() as draft:
        plain, drafted = (greedy(model, TOKENS[:length], draft=one) for one in ("off", draft))
        assert drafted.logprobs == plain.logprobs
        assert drafted.timings.accepted_tokens or length > THRESHOLD - 2
        assert greedy(draft, TOKENS[:length]).logprobs == plain.logprobs
        repeating = {"logits_processor": [lambda ids, scores: scores.put(ids[-4], 1e4)]}
        plain, drafted = (
            greedy(model, (TOKENS[:4] * 20)[:length], draft=one, **repeating) for one in ("off", "lookup")
        )
        assert drafted.logprobs == plain.logprobs
        assert_no_page_is_held(draft)


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_beams(long, prefix_cache):
    options = {"max_new_tokens": 12, "num_beams": 3, "num_return_sequences": 3}
    with long.load(prefix_cache=prefix_cache, prompt_chunk=32) as model, watched_steps(model) as (steps, _):
        assert_beams_match(long.reference, model.generate(PROMPT, **options), use_cache=False, **options)
        assert sum(start == 0 for step in steps for start, _ in step) == (2 if prefix_cache else 4)
        assert_no_page_is_held(model)


def test_samples_that_cross_together_do_not_overfill_a_step(long):
    with long.load(prompt_chunk=16) as model, watched_steps(model) as (steps, _):
        for sample in greedy(model, PROMPT, do_sample=True, top_k=1, num_return_sequences=4).sequences:
            long.assert_greedy(sample)
        assert max(sum(count for _, count in step) for step in steps) <= 2 * 16 + 4


@torch.no_grad()
def test_contrastive_search(long):
    ids, alpha = list(PROMPT), 0.9
    for _ in range(14):
        chances, tokens = long.reference(torch.tensor([ids]), use_cache=False).logits[0, -1].softmax(0).topk(6)
        trials = torch.tensor([[*ids, token] for token in tokens])
        states = torch.nn.functional.normalize(long.reference.model(trials, use_cache=False).last_hidden_state, dim=2)
        likeness = (states[:, :-1] * states[:, -1:]).sum(2).amax(1)
        ids.append(int(tokens[((1 - alpha) * chances - alpha * likeness).argmax()]))
    with long.load(prompt_chunk=20) as model:
        assert model.generate(PROMPT, penalty_alpha=alpha, top_k=6, **REPLY).token_ids == ids[len(PROMPT) :]
        assert_no_page_is_held(model)


def test_embeddings_are_run_again_too(long):
    rows = long.reference.get_input_embeddings().weight.detach().numpy()[PROMPT]
    with long.load(prompt_chunk=20) as model:
        assert model.generate(inputs_embeds=rows, logprobs=True, **REPLY).logprobs == greedy(model, PROMPT).logprobs


def test_a_shift_back_under_the_threshold_keeps_no_key_from_past_it(case):
    with case.load(context_length=80) as model:
        result = greedy(model, TOKENS[:80], keep=10)
        assert result.logprobs[1:] == greedy(model, TOKENS[:10] + TOKENS[45:80] + result.token_ids[:1]).logprobs[:-1]


def test_a_window_that_has_passed_the_start(tmp_path):
    sizes = SIZES["llama"] | {"pad_token_id": 0, "sliding_window": 5}
    windowed = Case(tmp_path, False, "phi3", **sizes, **LONG)
    with windowed.load(prompt_chunk=16) as model:
        windowed.assert_greedy(greedy(model, PROMPT))


def test_jobs_that_reuse_a_prefix_and_then_give_up_their_pages(case):
    prompts = [TOKENS[:length] for length in (90, 90, 60, 62, 70, 64)]
    with case.load(prompt_chunk=20) as model:
        expected = [greedy(model, prompt, max_new_tokens=45).logprobs for prompt in prompts]
        thread = SchedulerThread(model, lambda jobs: None, 6, most_pages=8)
        context = model.generator.prepare(REPLY | {"logprobs": True, "max_new_tokens": 45})
        jobs = [ServedJob(Generation(context, prompt)) for prompt in prompts]
        thread.submit(jobs)
        wait_until(lambda: not thread.load)
        thread.close()
        assert [job.result.logprobs for job in jobs] == expected
        assert thread.batch.preemptions > 1
        assert any(job.result.timings.reused_tokens for job in jobs)


@USES_COMPLETIONS
def test_the_server_scores_each_token_once(long):
    with serving(long.file, prompt_chunk=20) as served:
        choices = served.complete(PROMPT, max_tokens=14, logprobs=0, n=2, extra_body={"ignore_eos": True}).choices
        expected = greedy(served.model, PROMPT).logprobs
    for choice in choices:
        assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=1e-6)


def test_an_onnx_export(case, tmp_path):
    with nspeed.load(nspeed.export_onnx(case.file, tmp_path / "onnx"), threads=1, prompt_chunk=20) as model:
        for prompt in (PROMPT, TOKENS[:80], PROMPT):
            case.assert_greedy(greedy(model, prompt))


def test_a_split_model(long, tmp_path):
    long.assert_greedy(job_on_ranks(2, tmp_path, rank_jobs.reply, long.file, PROMPT, REPLY | {"logprobs": True}))


def test_an_image_is_placed_again_in_its_own_decoder(tmp_path):
    """The oracle is a prompt that is past the threshold from its start, which other tests hold against transformers."""
    multimodal.phi4(tmp_path)
    rope = {"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [9.0] * 6}
    text, options = f"the fox {multimodal.IMAGE} the dog", {"images": [picture(1, 39, 60)], "eos_token_id": []}
    with nspeed.load(nspeed.convert_model(tmp_path, tmp_path / "plain.gguf"), threads=1) as model:
        length = len(model.generate(text, max_new_tokens=1, **options).prompt_token_ids)
    edit_config(tmp_path, without=["rope_parameters"], rope_scaling=rope, original_max_position_embeddings=length + 2)
    with nspeed.load(nspeed.convert_model(tmp_path, tmp_path / "long.gguf"), threads=1, prompt_chunk=20) as model:
        assert model.engine.rope.long == {length + 2}
        crossing = greedy(model, text, max_new_tokens=6, **options)
        model.reset_cache()
        past = greedy(model, model.tokenizer.encode(text) + crossing.token_ids[:3], max_new_tokens=3, **options)
    assert crossing.logprobs[3:] == past.logprobs


def test_verification_passes_across_the_threshold(tmp_path):
    probe = Case(tmp_path / "probe", False)
    length = int(next(line for line in verify(probe.file, probe.folder).lines() if "Logits" in line).split()[2][1:])
    crossing = Case(tmp_path / "crossing", False, **LONG | {"original_max_position_embeddings": length + 1})
    verification = verify(crossing.file, crossing.folder)
    assert verification.ok, verification.lines()
