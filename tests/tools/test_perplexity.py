import math
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, processors

import nspeed
from support.models.checkpoints import TRAINING_TEXT, reference_model, tiny_checkpoint

TEXT = " ".join(np.random.default_rng(0).choice(TRAINING_TEXT.split(), 400))


def add_bos(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def windows(folder, size):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    return torch.tensor(ids[: len(ids) // size * size]).reshape(-1, size)


@torch.no_grad()
def log_probabilities(folder, batch):
    return reference_model(folder)(batch).logits[:, :-1].double().log_softmax(-1)


def measure(model, dataset, **options):
    return nspeed.perplexity(model, dataset, threads=1, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(TEXT + "\n")
    return path


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gpt_neox"])
def test_perplexity_equals_transformers(tmp_path, text_file, model_type):
    folder = tiny_checkpoint(tmp_path, model_type)
    # The longer window takes two slices.
    results = measure(folder, text_file, ctx_size=[33, 300])
    assert [result.ctx_size for result in results] == [33, 300]
    for result in results:
        batch = windows(folder, result.ctx_size)
        with torch.no_grad():
            loss = reference_model(folder)(batch, labels=batch).loss
        assert result.perplexity == pytest.approx(math.exp(loss), rel=1e-4)
        assert (result.chunks, result.tokens) == (len(batch), batch[:, 1:].numel())
        assert (result.kl, result.top1_agreement) == (None, None)


@pytest.mark.parametrize(
    ("score", "size", "first"), [("all", 300, 0), ("second_half", 65, 32), ("second_half", 400, 200)]
)
def test_divergence_agreement_and_error_equal_a_direct_computation(tmp_path, folder, text_file, score, size, first):
    other = tiny_checkpoint(tmp_path, rms_norm_eps=0.02)
    batch = windows(folder, size)
    base, changed = (log_probabilities(one, batch)[:, first:] for one in (folder, other))
    losses = -changed.gather(-1, batch[:, first + 1 :, None]).flatten()
    agreement = (base.argmax(-1) == changed.argmax(-1)).double().mean().item()
    assert 0.1 < agreement < 0.99

    result, itself = measure([other, folder], text_file, ctx_size=size, score=score, reference=folder)
    assert result.tokens == len(losses)
    assert result.perplexity == pytest.approx(losses.mean().exp().item(), rel=1e-4)
    assert result.stderr == pytest.approx((losses.mean().exp() * losses.std() / len(losses) ** 0.5).item(), rel=1e-4)
    assert result.kl == pytest.approx((base.exp() * (base - changed)).sum(-1).mean().item(), rel=1e-4)
    assert result.top1_agreement == pytest.approx(agreement)
    assert (itself.kl, itself.top1_agreement, itself.perplexity) == (0, 1, result.reference_perplexity)


@pytest.mark.parametrize(("score", "first"), [("all", 0), ("second_half", 8)])
def test_bos_replaces_the_first_token_of_each_window(tmp_path, text_file, score, first):
    folder = add_bos(tiny_checkpoint(tmp_path))
    batch = windows(folder, 16)[:5]
    assert (batch[:, 0] == 0).tolist() == [True, False, False, False, False]
    batch[:, 0] = 0
    losses = -log_probabilities(folder, batch).gather(-1, batch[:, 1:, None])[:, first:]
    (result,) = measure(folder, text_file, ctx_size=16, chunks=5, score=score)
    assert result.tokens == losses.numel()
    assert result.perplexity == pytest.approx(losses.mean().exp().item(), rel=1e-4)


def test_a_named_tokenizer_serves_the_models_and_the_reference(tmp_path, folder, text_file):
    with_bos = add_bos(tiny_checkpoint(tmp_path))
    (expected,) = measure(with_bos, text_file, ctx_size=16)
    (result,) = measure(folder, text_file, ctx_size=16, reference=folder, tokenizer=with_bos)
    assert result.perplexity == result.reference_perplexity == expected.perplexity
    assert result.perplexity != measure(folder, text_file, ctx_size=16)[0].perplexity


def test_a_long_window_never_holds_all_its_logits(tmp_path):
    size, vocab_size = 4096, 8192
    folder = tiny_checkpoint(tmp_path / "wide", vocab_size=vocab_size, max_position_embeddings=size)
    f32, f16 = (nspeed.convert_model(folder, tmp_path / f"{kind}.gguf", outtype=kind) for kind in ("f32", "f16"))
    (tmp_path / "long.txt").write_text(TEXT * 8)
    tracemalloc.start()
    try:
        (result,) = measure(f16, tmp_path / "long.txt", ctx_size=size, chunks=1, reference=f32)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert result.tokens == size - 1
    assert peak < size * vocab_size * 4 / 4


def test_the_default_window_fits_the_shortest_context(tmp_path, folder, text_file):
    short = tiny_checkpoint(tmp_path, max_position_embeddings=48)
    assert [result.ctx_size for result in measure(folder, text_file)] == [512]
    assert [result.ctx_size for result in measure([folder, short], text_file)] == [48, 48]


def test_progress_ends_at_its_total(folder, text_file):
    model, calls = nspeed.convert_model(folder, text_file.with_name("f32.gguf")), []
    measure(model, text_file, ctx_size=[8, 300], chunks=2, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert calls[-1] == (2 * 7 + 2 * 299,) * 2


def test_a_reference_needs_the_same_tokens(tmp_path, folder, text_file):
    with pytest.raises(nspeed.InputError, match="320 and 352"):
        measure(folder, text_file, reference=tiny_checkpoint(tmp_path / "wider", vocab_size=352))
    with pytest.raises(nspeed.InputError, match="different tokens"):
        measure(folder, text_file, reference=add_bos(tiny_checkpoint(tmp_path / "bos")))


@pytest.mark.parametrize(
    "options", [{"ctx_size": "64"}, {"chunks": 0}, {"score": "half"}, {"memory_dtype": []}, {"context": 64}]
)
def test_bad_options_are_named(folder, text_file, options):
    with pytest.raises(nspeed.OptionError, match=next(iter(options))):
        measure(folder, text_file, **options)
