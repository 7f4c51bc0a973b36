import json
from collections import Counter

import jsonschema
import numpy as np
import pydantic
import pytest

from support.models.checkpoints import reference_logits
from support.serving import ENDLESS, HELLO, USES_COMPLETIONS, serving

pytestmark = USES_COMPLETIONS

PROMPT = "Once upon a time"


def reference_logprobs(checkpoint, ids):
    logits = reference_logits(checkpoint, ids).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def test_models_and_health(served):
    assert [(one.id, one.max_model_len) for one in served.client.models.list()] == [("tiny", 1024)]
    assert served.client.models.retrieve("tiny").object == "model"
    assert served.http.get("/health").json() == {"status": "ok"}


def test_a_completion_is_what_generate_gives(served, alone):
    expected, reply = alone.generate(PROMPT, max_new_tokens=16), served.complete()
    assert (reply.object, reply.model) == ("text_completion", "tiny")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (expected.text, "length")
    count = len(expected.prompt_token_ids)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        count,
        16,
        count + 16,
    )


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_a_chat_is_what_generate_gives(served, alone, limit):
    reply = served.chat(**{limit: 12}, seed=3, top_p=0.5, user="someone", store=False, stop=None)
    assert (reply.object, reply.choices[0].message.role) == ("chat.completion", "assistant")
    assert reply.choices[0].message.content == alone.generate(HELLO, max_new_tokens=12).text


def test_a_chat_without_a_limit_fills_the_context(served):
    reply = served.chat([{"role": "user", "content": "x" * 980}], **ENDLESS)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (1024, "length")


def test_parts_and_the_developer_role(served, alone):
    parts = [{"type": "text", "text": "Hello"}, {"type": "text", "text": "fox"}]
    reply = served.chat(
        [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}], max_tokens=9
    )
    plain = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello\nfox"}]
    assert reply.choices[0].message.content == alone.generate(plain, max_new_tokens=9).text


def test_a_template_without_a_system_role_gets_it_from_the_user(f32_file, alone):
    template = "{% for m in messages %}{{ raise_exception('No') if m.role == 'system' }}{{ m.content }}|{% endfor %}"
    with serving(f32_file, template) as served:
        reply = served.chat([{"role": "system", "content": "Be brief"}, *HELLO], max_tokens=9)
    assert reply.choices[0].message.content == alone.generate("Be brief\n\nHello|", max_new_tokens=9).text


def test_a_stream_adds_up_to_the_whole_reply(served):
    options = {"n": 3, "temperature": 1, "seed": -5, "max_tokens": 30, "logprobs": True, "top_logprobs": 2}
    whole = served.chat(**options)
    *chunks, last = served.chat(**options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == (
        [],
        whole.usage.model_copy(update={"prompt_tokens_details": last.usage.prompt_tokens_details}),
    )
    assert {(chunk.id, chunk.object, chunk.usage) for chunk in chunks} == {(last.id, "chat.completion.chunk", None)}
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]


def test_a_stream_is_server_sent_events(served):
    response = served.http.post("/v1/completions", json={"prompt": PROMPT, "stream": True, "temperature": 0})
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert response.headers["content-type"].startswith("text/event-stream")
    texts = [json.loads(event.removeprefix("data: "))["choices"][0]["text"] for event in events]
    assert "".join(texts) == served.complete().choices[0].text


def test_sampling_follows_the_seed_and_the_filters(served, alone):
    expected = alone.generate(PROMPT, max_new_tokens=16, do_sample=True, seed=7, temperature=1.5, top_p=0.9, top_k=0)
    options = {"temperature": 1.5, "top_p": 0.9, "extra_body": {"top_k": -1}}
    assert served.complete(seed=7, **options).choices[0].text == expected.text
    assert served.complete(seed=8, **options).choices[0].text != expected.text
    assert served.complete(**options).choices[0].text != served.complete(**options).choices[0].text


def test_stop_strings_and_eos(served):
    text = served.complete(max_tokens=30).choices[0].text
    stop = text[10:14]
    choice = served.complete(max_tokens=30, stop=stop).choices[0]
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")
    streamed = served.complete(max_tokens=30, stop=["never this", stop], stream=True)
    assert "".join(chunk.choices[0].text for chunk in streamed) == choice.text
    ended = served.chat(logit_bias={"0": 100}, logprobs=True)
    assert (ended.choices[0].message.content, ended.choices[0].finish_reason) == ("", "stop")
    assert (ended.usage.completion_tokens, ended.choices[0].logprobs.content) == (1, [])
    assert served.chat(logit_bias={"0": 100}, extra_body={"min_tokens": 4}).usage.completion_tokens == 5


def test_many_prompts_with_many_choices(served, alone):
    prompts = [[40, 41, 42], [50, 51]]
    reply = served.complete(prompts, n=2, best_of=2, max_tokens=5)
    texts = [result.text for result in alone.generate(prompts, max_new_tokens=5) for _ in range(2)]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 20)


def test_penalties_and_biases_follow_their_formula(served, alone):
    ids, new, bias = alone.tokenizer.encode(PROMPT), [], {70: 6.0, 71: 5.5, 0: -100.0}
    for _ in range(25):
        scores = alone.logits(ids + new)[-1]
        for token, count in Counter(new).items():
            scores[token] -= 0.4 * count + 1.5
        for token, amount in bias.items():
            scores[token] += amount
        new.append(int(scores.argmax()))
    assert max(Counter(new).values()) > 2
    reply = served.complete(max_tokens=25, frequency_penalty=0.4, presence_penalty=1.5, logit_bias=bias)
    assert reply.choices[0].text == alone.tokenizer.decode(new, skip_special_tokens=True)


def test_chat_logprobs_match_transformers(served, alone, checkpoint):
    result = alone.generate(HELLO, max_new_tokens=10)
    rows = reference_logprobs(checkpoint, result.prompt_token_ids + result.token_ids)[-11:-1]
    choice = served.chat(max_tokens=10, logprobs=True, top_logprobs=3).choices[0]
    entries = choice.logprobs.content
    np.testing.assert_allclose([entry.logprob for entry in entries], rows.max(axis=1), atol=1e-4)
    tops = [[one.logprob for one in entry.top_logprobs] for entry in entries]
    np.testing.assert_allclose(tops, -np.sort(-rows)[:, :3], atol=1e-4)
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == choice.message.content


@pytest.mark.parametrize("new", [0, 3])
def test_echo_scores_the_prompt_as_transformers_does(served, alone, checkpoint, new):
    prompt = "The naïve fox jumps. " * 12  # More than one chunk of scored tokens.
    result = alone.generate(prompt, max_new_tokens=new)
    ids, count = result.prompt_token_ids + result.token_ids, len(result.prompt_token_ids)
    rows = reference_logprobs(checkpoint, ids)[:-1]
    choice = served.complete(prompt, echo=True, logprobs=1, max_tokens=new).choices[0]
    scores = choice.logprobs
    assert count > 128
    assert (choice.text, scores.token_logprobs[0], scores.top_logprobs[0]) == (prompt + result.text, None, None)
    np.testing.assert_allclose(scores.token_logprobs[1:], rows[np.arange(len(rows)), ids[1:]], atol=1e-4)
    np.testing.assert_allclose([max(top.values()) for top in scores.top_logprobs[1:]], rows.max(axis=1), atol=1e-4)
    assert len(scores.text_offset) == len(ids)
    for token, offset in zip(scores.tokens[:count], scores.text_offset, strict=False):
        assert token.startswith("bytes:") or prompt.startswith(token, offset)
    chunks = [one.choices[0] for one in served.complete(prompt, echo=True, logprobs=1, max_tokens=new, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [offset for chunk in chunks for offset in chunk.logprobs.text_offset] == scores.text_offset


def test_usage_counts_the_reused_tokens(served):
    start = list(range(100, 200))
    assert served.complete([*start, 5]).usage.prompt_tokens_details.cached_tokens == 0
    assert served.complete([*start, 6, 7]).usage.prompt_tokens_details.cached_tokens == 100


def test_response_formats(served):
    class Verdict(pydantic.BaseModel):
        guilty: bool
        appeal: bool | None

    parsed = served.client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Verdict, n=2, seed=0)
    assert all(isinstance(choice.message.parsed, Verdict) for choice in parsed.choices)
    schema = {"type": "array", "items": {"$ref": "#/$defs/a"}, "maxItems": 3, "$defs": {"a": {"enum": ["é", 2]}}}
    choice = served.chat(
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    ).choices[0]
    jsonschema.validate(json.loads(choice.message.content), schema)
    assert choice.finish_reason == "stop"
    closers = {served.model.tokenizer.encode(text)[0]: bias for text, bias in (('"', 50), ("}", 60))}
    content = served.chat(response_format={"type": "json_object"}, logit_bias=closers).choices[0].message.content
    assert isinstance(json.loads(content), dict)
