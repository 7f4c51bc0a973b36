"""Thoughts, tools and templates in ns-run."""

import json

import pytest

import nspeed
from nspeed.cli import run
from support.commands import assert_refused, ns, ns_json, ns_ok
from support.scripted import blank_file, chat_template, saying, tool, with_template

START = "{{ '<think></think>' if enable_thinking is false else '<think>' }}"
TEMPLATE = chat_template(start=START, thought="<think>{{ m.reasoning_content }}</think>")
CALL = '<tool_call>\n{"name": "look", "arguments": {"city": "%s"}}\n</tool_call>'


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Sets what the model of ns-run says, reply by reply, and gives its tokenizer."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tools.json").write_text(json.dumps([tool(city={"type": "string"})]))
    path, replies, prepare = blank_file(tmp_path / "m.gguf"), [], run.generation_options

    def load(name, **options):
        model = with_template(nspeed.load(path, threads=1), TEMPLATE)
        texts, scripts = iter(replies), {}

        def favour(ids, scores):
            if len(ids) - 1 not in scripts:
                scripts[len(ids) - 1] = saying(model.tokenizer, next(texts))
            scripts[len(ids)] = scripts.pop(len(ids) - 1)
            scripts[len(ids)](ids, scores)

        processors[:] = [favour]
        return model

    processors = []
    monkeypatch.setattr(run, "load", load)
    monkeypatch.setattr(run, "generation_options", lambda flags: prepare(flags) | {"logits_processor": processors})

    def script(*texts):
        replies[:] = texts
        return load(path).tokenizer

    return script


def test_thoughts_go_to_stderr_and_calls_are_lines_of_json(script):
    script("Hm.</think>Looking." + CALL % "Köln")
    args = ["run", "-m", "m.gguf", "-p", "Hi", "--tools", "tools.json"]
    output = ns_ok(*args)
    assert (output.stderr, output.stdout) == ("Hm.\n\n", 'Looking.\n{"name": "look", "arguments": {"city": "Köln"}}\n')
    (result,) = ns_json(*args)["results"]
    assert (result["reasoning"], result["tool_calls"]) == ("Hm.", [{"name": "look", "arguments": {"city": "Köln"}}])
    assert "still thinking" in ns_ok(*args, "-n", 2).stderr
    assert ns(*args, "-n", len(result["token_ids"]) - 6).exit_code == 1


@pytest.mark.parametrize(
    ("flags", "ending"),
    [
        (["--reasoning", "on"], ":<think>"),
        (["--reasoning", "off"], "<think></think>"),
        (["--chat_template_kwargs", '{"enable_thinking": false}'], "<think></think>"),
        (["--chat-template", "own.jinja"], "Q: Hi"),
    ],
)
def test_flags_reach_the_template_and_imply_a_chat(script, tmp_path, flags, ending):
    tokenizer = script("Yes")
    (tmp_path / "own.jinja").write_text("Q: {{ messages[0].content }}\n")
    (result,) = ns_json("run", "-m", "m.gguf", "-p", "Hi", *flags)["results"]
    assert tokenizer.decode(result["prompt_token_ids"]).endswith(ending)


def test_a_conversation_keeps_thoughts_calls_and_their_results(script):
    tokenizer = script("Two.</think>" + CALL % "A" + CALL % "B", "So.</think>Wet.", "</think>Bye.")
    args = ["run", "-m", "m.gguf", "-i", "--tools", "tools.json"]
    *_, last = ns_json(*args, input="Hi\nRain\nSnow\nThanks\n")["results"]
    assert tokenizer.decode(last["prompt_token_ids"]).replace("<|eos|>", "").split("<|turn|>")[2:] == [
        "user:Hi",
        "assistant:<think>Two.</think>" + CALL % "A" + CALL % "B",
        "tool:Rain",
        "tool:Snow",
        "assistant:<think>So.</think>Wet.",
        "user:Thanks",
        "assistant:<think>",
    ]


def test_bad_flags_are_explained(script, tmp_path):
    (tmp_path / "bad.json").write_text("[{")
    args = ["run", "-m", "m.gguf", "-p", "Hi"]
    assert_refused([*args, "--tools", "bad.json"], 1, "bad.json cannot be used as tools")
    assert_refused([*args, "--chat_template_kwargs", "[1]"], 2, "must be a JSON object")
    assert_refused([*args, "--reasoning", "on", "--reasoning_effort", "low"], 2, "not both")


def test_one_reply_runs_to_its_end_and_plain_text_and_batches_have_a_limit(f32_file):
    def lengths(*args, input=None):
        found = ns("run", "-m", f32_file, "-t", 1, "-c", 320, "--eos_token_id", "", *args, "--json", input=input)
        results = json.loads(found.stdout)["results"]
        assert ("length limit" in found.stderr) == (results[0]["finish_reason"] == "length")
        assert ("add --chat" in found.stderr) == (args[0] == "-p")
        return [len(one["token_ids"]) if one["finish_reason"] == "length" else one["finish_reason"] for one in results]

    assert lengths("--chat", "-p", "Hi") == lengths("-i", input="Hi\n") == ["context"]
    assert lengths("--chat", "-p", "Hi", "-n", 5) == [5]
    assert lengths("-p", "Hi") == [256]
    assert lengths("--chat", "-p", "Hi", "-p", "Ho") == [256, 256]
