import pytest
from pydantic import BaseModel

import nspeed
from nspeed.runtime.chat.reasoning import effort_variables
from support.scripted import QUESTION, babbling, chat_template, prompt_of, say, saying, tool

THOUGHT = "<think>{{ m.reasoning_content }}</think>"
SWITCH = "{{ '<think></think>' if enable_thinking is defined and not enable_thinking else '<think>\n' }}"
CHANNELS = (
    "{% for m in messages %}{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}"
    "{{ '<|eos|>' if m.role == 'assistant' else '<|end|>' }}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
# Each template, and what its model writes before its thought and between that and the answer.
KINDS = {
    "opened by the model": (chat_template(thought=THOUGHT), "<think>\n", "\n</think>\n\n"),
    "opened by the prompt": (chat_template(start=SWITCH), "", "\n</think>\n\n"),
    "tags of its own": (chat_template(thought="<mull>{{ m.reasoning_content }}<said>"), "<mull>", "<said>"),
    "only mentioned": ("{# [THINK] [/THINK] #}" + chat_template(), "[THINK]", "[/THINK]"),
    "channels": (CHANNELS, "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
}


@pytest.fixture(params=KINDS)
def thinking(request, scripted):
    """A model, and a function that writes a reply in its way."""
    template, before, between = KINDS[request.param]
    return scripted(template), lambda thought, answer: before + thought + between + answer


def test_the_thought_is_not_in_the_text(thinking):
    model, reply = thinking
    written = reply("Six\n\nsevens <b>.", "It is 42, and <think> is a tag. ")
    for options in ({}, {"tools": [tool()]}, {"num_beams": 2}, {"draft": "lookup"}):
        result = say(model, written, **options)
        assert (result.reasoning, result.text) == ("Six\n\nsevens <b>.", "It is 42, and <think> is a tag. ")
    assert result.message == {"role": "assistant", "content": result.text, "reasoning_content": result.reasoning}


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_a_stream_gives_text_or_all_events(thinking, options):
    model, reply = thinking

    def stream():
        script = saying(model.tokenizer, reply("Let me see", "Sunny today"))
        return model.stream(QUESTION, logits_processor=script, **options)

    assert "".join(stream()) == "Sunny today"
    events = list(stream().events())
    assert "".join(text for kind, text in events if kind == "reasoning") == "Let me see"
    assert (len(events) > 2) == (not options)


def test_an_answer_keeps_the_indentation_of_its_first_line(thinking):
    model, reply = thinking
    assert say(model, reply("Hm", "\n    return 1\n")).text == "    return 1\n"


def test_the_messages_of_one_reply_are_kept_apart(scripted):
    parts = [("analysis", "One"), ("commentary", "Looking."), ("analysis", "Two"), ("final", "Done")]
    text = "<|end|><|start|>assistant".join(f"<|channel|>{channel}<|message|>{words}" for channel, words in parts)
    result = say(scripted(CHANNELS), text)
    assert (result.reasoning, result.text) == ("One\n\nTwo", "Looking.\n\nDone")


def test_a_channel_opens_after_some_text_too(scripted):
    result = say(scripted(chat_template() + "{# <|channel> <channel|> #}"), "Hi<|channel>thought\nHm<channel|>So")
    assert (result.reasoning, result.text) == ("Hm", "Hi\n\nSo")


def test_an_open_thought_is_continued_however_it_is_given(thinking):
    model, reply = thinking
    prompts = set()
    for given in ({"reasoning_content": "Let me"}, {"content": "<think>\nLet me"}):
        chat, rest = [*QUESTION, {"role": "assistant"} | given], " see" + reply("@", "Done").partition("@")[2]
        result = say(model, rest, chat, continue_final_message=True)
        assert (result.reasoning, result.text) == (" see", "Done")
        prompts.add(model.tokenizer.decode(result.prompt_token_ids))
    assert [prompt[-6:] for prompt in prompts] == ["Let me"]


def test_a_header_that_a_limit_cuts_is_no_text(scripted):
    model, (_, before, between) = scripted(CHANNELS), KINDS["channels"]
    text = f"{before}Hm{between}"
    limits = range(1, len(model.tokenizer.encode(text, False)))
    assert {say(model, text, max_new_tokens=limit).text for limit in limits} == {""}


def test_a_stop_string_ends_only_the_text(thinking):
    model, reply = thinking
    result = say(model, reply("One. Two.", "Three. Four."), stop_strings=".")
    assert (result.reasoning, result.text, result.finish_reason) == ("One. Two.", "Three", "stop")


class Answer(BaseModel):
    answer: int


@pytest.mark.parametrize("constraint", [{"json_schema": Answer}, {"regex": r'\{"answer": \d\d\}'}])
def test_a_constraint_begins_after_the_thought(thinking, constraint):
    model, reply = thinking
    result = say(model, reply("Six sevens.", '{"answer": 42}'), **constraint)
    assert (result.reasoning, result.text, result.cut_short) == ("Six sevens.", '{"answer": 42}', False)
    assert say(model, reply("Six sevens.", "Forty-two"), **constraint).text.startswith('{"answer":')
    assert say(model, reply("Six sevens." * 9, ""), max_new_tokens=30, **constraint).cut_short


@pytest.mark.parametrize("seed", range(3))
def test_a_model_that_babbles_still_fits(thinking, seed):
    options = {"regex": "[ab]{3}", "thinking_budget": 5, "logits_processor": babbling(seed)}
    result = thinking[0].generate(QUESTION, max_new_tokens=99, **options)
    assert (len(result.text), result.text.strip("ab"), result.cut_short) == (3, "", False)


def test_a_budget_closes_the_thought(thinking):
    model, reply = thinking
    endless = reply("Z" * 50, "")
    assert set(say(model, endless, thinking_budget=12).reasoning) == {"Z"}
    assert 8 <= len(say(model, endless, thinking_budget=12).reasoning) <= 12
    assert say(model, endless, reasoning_effort="none").reasoning is None
    assert say(model, reply("Z", "Done"), thinking_budget=40).text == "Done"


def test_a_thought_gets_more_tokens_by_default(scripted):
    model = scripted(chat_template(start=SWITCH))
    long = saying(model.tokenizer, "Z" * 300 + "</think>Done")
    assert model.generate(QUESTION, logits_processor=long).text == "Done"
    assert len(model.generate(QUESTION, reasoning_effort="none").token_ids) == 256


@pytest.mark.parametrize("tags", [([], ["<think>", "</think>"]), (["<think>", "</think>"], []), ([], [])])
def test_think_tags_count_whatever_the_template_and_the_vocabulary(scripted, tags):
    model = scripted(chat_template(), tags)
    result = say(model, "\n<think>Hm</think> Yes")
    assert (result.reasoning, result.text) == ("Hm", "Yes")
    assert [say(model, text).text for text in (" <thing> \n", "<thin", " \n")] == [" <thing> \n", "<thin", " \n"]
    assert model.generate("Hi", logits_processor=saying(model.tokenizer, "<think>Hm")).reasoning is None


def test_thinking_is_turned_off_in_the_template(scripted):
    model = scripted(chat_template(start=SWITCH))
    off = [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
    for options in (*off, {"reasoning_effort": "high", "chat_template_kwargs": '{"enable_thinking": false}'}):
        assert prompt_of(model, **options).endswith("<think></think>")
        assert say(model, "Yes", **options).text == "Yes"
    assert prompt_of(model, reasoning_effort="low").endswith("<think>\n")


@pytest.mark.parametrize(
    ("template", "effort", "variables"),
    [
        ("{{ reasoning_effort or 'medium' }}", "max", {"reasoning_effort": "high"}),
        ("{{ reasoning_effort or 'medium' }}", "none", {"reasoning_effort": "low"}),
        ("{{ enable_thinking and reasoning_effort in ('xhigh', 'low') }}", "high", {"reasoning_effort": "xhigh"}),
        ("{{ enable_thinking and reasoning_effort in ('xhigh', 'low') }}", "none", {}),
        ("{{ reasoning_effort in ('high', 'low', 'no_think') }}", "none", {"reasoning_effort": "no_think"}),
        ("{{ reasoning_effort in ('high', 'low', 'no_think') }}", "auto", {"reasoning_effort": "high"}),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(template, effort, variables):
    assert effort_variables(effort, template) == {"enable_thinking": effort != "none"} | variables


def test_a_template_may_name_its_switch_otherwise(scripted):
    model = scripted(chat_template(start="{{ 'on' if thinking is defined and thinking else 'off' }}"))
    assert [prompt_of(model, reasoning_effort=effort)[-3:] for effort in ("auto", "none")] == [":on", "off"]


@pytest.mark.parametrize("options", [{"reasoning_effort": "none"}, {"thinking_budget": 0}, {"tools": [tool()]}])
def test_plain_text_refuses_the_options_of_chats(scripted, options):
    with pytest.raises(nspeed.OptionError, match=f"{next(iter(options))} applies only to a chat"):
        scripted(chat_template()).generate("Hi", **options)
