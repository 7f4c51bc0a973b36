"""A field of another API or server has its effect or is refused, in every text API. It is never just ignored."""

import pytest

from support.serving import HELLO

CHATS = {"chat/completions": {"messages": HELLO}, "responses": {"input": "Hello"}, "messages": {"messages": HELLO}}
APIS = CHATS | {"completions": {"prompt": "Hello"}}
SCHEMA = {"type": "object"}
UNOFFERED = {
    **dict.fromkeys(("format", "json_schema", "guided_json", "structural_tag"), SCHEMA),
    **dict.fromkeys(("grammar", "regex", "ebnf", "previous_response_id", "lora_path"), "a"),
    **{"num_beams": 2, "n_cmpl": 2, "n_probs": 1, "modalities": ["text", "audio"], "audio": {"voice": "a"}},
}


def ask(served, api, **fields):
    return served.http.post(f"/v1/{api}", json=APIS[api] | fields)


def generated(response):
    usage = response.json()["usage"]
    return usage.get("completion_tokens", usage.get("output_tokens"))


@pytest.mark.parametrize("api", APIS)
def test_what_an_api_cannot_give_is_refused(served, api):
    of_completions = {"n": 2, "response_format": {"type": "json_object"}, "logprobs": True, "best_of": 2}
    others = {
        "completions": {"tools": [{"name": "f"}], "system": "Be brief"},
        "chat/completions": {"system": "Be brief", "instructions": "Be brief", "suffix": "a"},
        "responses": of_completions | {"system": "Be brief"},
        "messages": of_completions | {"instructions": "Be brief"},
    }
    for name, value in (UNOFFERED | others[api]).items():
        response = ask(served, api, max_tokens=1, **{name: value})
        assert (response.status_code, name in response.text) == (400, True), name
    usual = {"n": 1, "best_of": 1, "response_format": {"type": "text"}, "modalities": ["text"], "grammar": ""}
    assert ask(served, api, max_tokens=1, **usual).status_code == 200


@pytest.mark.parametrize("api", APIS)
def test_a_limit_counts_under_every_name(chatting, script, api):
    script("1 2 3 4 5 6 7 8 9")
    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict"):
        assert generated(ask(chatting, api, **{name: 3})) == 3
    for name in ("stop", "stop_sequences"):
        assert '"1 2 3"' in ask(chatting, api, **{name: [" 4"]}).text


@pytest.mark.parametrize("api", CHATS)
def test_thinking_is_set_under_every_name(chatting, script, api):
    for off in [
        {"reasoning_effort": "none"},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"thinking": {"type": "disabled"}, "reasoning_effort": "high"},
        {"enable_thinking": False, "reasoning": {"summary": "auto"}},
        {"think": False},
    ]:
        ask(chatting, api, **off)
        assert script.prompts.pop().endswith("[assistant]<think></think>"), off
    for on in ({"think": "low"}, {"thinking": True}, {"reasoning": {}}):
        ask(chatting, api, **on)
        assert script.prompts.pop().endswith("[assistant]"), on
    script("<think>1 2 3 4 5 6 7 8 9</think>So.")
    for budget in ({"reasoning": {"max_tokens": 6}}, {"thinking": {"type": "enabled", "budget_tokens": 6}}):
        text = ask(chatting, api, max_tokens=12, **budget).text
        assert ('"1' in text, "1 2 3 4 5" in text) == (True, False)


def test_the_sampling_habits_of_llama_cpps_clients(served):
    def text(**fields):
        return ask(served, "completions", ignore_eos=True, **fields).json()["choices"][0]["text"]

    assert text(seed=-1, temperature=2) != text(seed=-1, temperature=2)
    assert text(repeat_penalty=0.1, temperature=0) == text(repetition_penalty=0.1, temperature=0) != text(temperature=0)


def test_a_billing_line_is_dropped_also_after_a_proxy(chatting, script):
    stamp = "x-anthropic-billing-header: cc_version=2.1.9.e5; cc_entrypoint=sdk-cli; cch=a5145;"
    for system in (f"{stamp}\nBe brief", stamp):
        chatting.chat([{"role": "system", "content": system}, *HELLO])
        ask(chatting, "responses", instructions=system)
    assert script.prompts == ["[system]Be brief|[user]Hello|[assistant]"] * 2 + ["[user]Hello|[assistant]"] * 2
