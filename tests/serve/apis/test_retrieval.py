from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import nspeed
from nspeed.serve.models import model_entry
from support.models.checkpoints import tiny_checkpoint
from support.models.encoders import QUERY, TEXTS, WIDTH, save_encoder, save_reranker
from support.serving import HELLO, serving, serving_models, wait_until, watched_steps

LONG = "a " * 300


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    makers = {"embedder": save_encoder, "reranker": save_reranker, "tiny": tiny_checkpoint}
    folders = {name: save(tmp_path_factory.mktemp(name)) for name, save in makers.items()}
    return {name: nspeed.convert_model(folder, folder / f"{name}.gguf") for name, folder in folders.items()}


@pytest.fixture(scope="module")
def served(files, tmp_path_factory):
    options = {"threads": 1, "prompt_cache": tmp_path_factory.mktemp("prompts")}
    with serving_models([model_entry(name, str(path), options) for name, path in files.items()]) as running:
        yield running


def embed(served, given, **options):
    reply = served.client.embeddings.create(input=given, **{"model": "embedder"} | options)
    assert [one.index for one in reply.data] == list(range(len(reply.data)))
    return np.array([one.embedding for one in reply.data], np.float32), reply


def rerank(served, **fields):
    body = {"model": "reranker", "query": QUERY, "documents": TEXTS} | fields
    return served.client.post("/rerank", body=body, cast_to=object)


# With no format named, the client asks for base64 and decodes it.
@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 7}])
def test_texts_and_ids_give_the_models_vectors(served, options):
    expected = served.model.embed(TEXTS, dimensions=options.get("dimensions"))
    ids = [served.model.tokenizer.encode(text) for text in TEXTS]
    for given in (TEXTS, ids):
        found, reply = embed(served, given, **options)
        assert np.array_equal(found, expected)
        assert (reply.model, reply.usage.prompt_tokens) == ("embedder", sum(map(len, ids)))
        assert np.array_equal(embed(served, given[1], **options)[0], expected[1:2])


def test_reranking(served, files):
    with nspeed.load(files["reranker"], threads=1) as model:
        scores = model.rerank(QUERY, TEXTS)
    order = np.argsort(-scores).tolist()
    assert rerank(served, raw_scores=True)["results"] == [{"index": at, "relevance_score": scores[at]} for at in order]
    best = rerank(served, top_n=2, return_documents=True, documents=[{"text": text} for text in TEXTS])["results"]
    assert [one["document"]["text"] for one in best] == [TEXTS[at] for at in order[:2]]
    assert [one["relevance_score"] for one in best] == pytest.approx(1 / (1 + np.exp(-scores[order[:2]])))


def test_a_long_text_is_named_or_cut(served):
    for call, name in [
        (lambda: embed(served, ["a", LONG]), "input"),
        (lambda: rerank(served, documents=["a", LONG]), "documents"),
    ]:
        with pytest.raises(openai.BadRequestError, match=rf"{name}\[1\]") as caught:
            call()
        assert (caught.value.code, caught.value.param) == ("context_length_exceeded", name)
    assert np.array_equal(
        embed(served, [LONG], extra_body={"truncate": True})[0], served.model.embed([LONG], truncate=True)
    )
    assert len(rerank(served, documents=[LONG], truncate=True)["results"]) == 1


@pytest.mark.parametrize(
    ("call", "param", "words"),
    [
        (lambda served: embed(served, []), "input", "from 1 to 2048"),
        (lambda served: embed(served, ["a"] * 2049), "input", "from 1 to 2048"),
        (lambda served: embed(served, [10**6]), "input", "vocabulary"),
        (lambda served: embed(served, {"text": "a"}), "input", "not dict"),
        (lambda served: embed(served, "a", dimensions=WIDTH + 1), "dimensions", f"1 to {WIDTH}"),
        (lambda served: embed(served, "a", encoding_format="int8"), "encoding_format", "base64"),
        (lambda served: embed(served, "a", extra_body={"stream": True}), "stream", "whole"),
        (lambda served: embed(served, "a", extra_body={"prompt_name": "x"}), "prompt_name", "no prompt"),
        (lambda served: embed(served, "a", model="tiny"), "model", "writes text"),
        (lambda served: embed(served, "a", model="reranker"), "model", "/v1/rerank"),
        (lambda served: rerank(served, model="embedder"), "model", "/v1/embeddings"),
        (lambda served: rerank(served, documents=[{"title": "a"}]), "documents", "must be a string"),
        (
            lambda served: served.client.chat.completions.create(model="embedder", messages=HELLO),
            "model",
            "an embedder",
        ),
    ],
)
def test_refusals(served, call, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        call(served)
    assert caught.value.param == param


def test_the_list_of_models_says_what_each_is_for(served):
    tasks = {one.id: one.task for one in served.client.models.list()}
    assert tasks == {"embedder": "embedding", "reranker": "rerank", "tiny": "text"}
    assert served.chat(max_tokens=1).usage.completion_tokens == 1


def test_requests_share_steps_and_one_that_is_dropped_frees_its_pages(files):
    with serving(files["embedder"], name="embedder") as served, ThreadPoolExecutor(3) as threads:
        with watched_steps(served.model, held=True) as (steps, permits):
            replies = [threads.submit(embed, served, text) for text in TEXTS[:3]]
            wait_until(lambda: served.sequences() == 3)
            permits.release(2)
            found = np.concatenate([reply.result()[0] for reply in replies])
            assert len(steps) <= 2
            while permits.acquire(blocking=False):
                pass
            with pytest.raises(openai.APITimeoutError):
                embed(served, [TEXTS[-1]] * 50, timeout=0.5)
            wait_until(lambda: served.metric("nspeed_requests_total", status="499"))
            permits.release(2)
            served.assert_no_page_is_held()
        assert np.array_equal(found, served.model.embed(TEXTS[:3]))
