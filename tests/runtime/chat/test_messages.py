"""Chats as apps send them, through templates that take less."""

import pytest

import nspeed
from nspeed.runtime.chat import template as rendering
from support.models import vision
from support.scripted import QUESTION, called, chat_template, prompt_of, say, saying, tool

PLAIN = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}{% endfor %}"
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ('user', 'assistant')[loop.index0 % 2] or not m.content %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}<|turn|>{{ m.role }}:{{ m.content }}{% endfor %}"
)
CALL = '<tool_call>\n{"name": "look", "arguments": {"city": "Oslo"}}\n</tool_call>'
TOOLS = [tool(city={"type": "string"})]


def messages(**texts):
    return [{"role": role.rstrip("_"), "content": text} for role, text in texts.items()]


@pytest.mark.parametrize(
    "template", [chat_template(), PLAIN, ALTERNATING, "{{ tools }}" + PLAIN, chat_template("{{ [].append(c) }}")]
)
def test_a_tool_loop_works_with_any_template(scripted, template):
    model = scripted(template)
    result = say(model, CALL, tools=TOOLS)
    assert called(result) == [("look", {"city": "Oslo"})]
    chat = [*QUESTION, result.message, {"role": "tool", "tool_call_id": result.tool_calls[0].id, "content": "Rain"}]
    for tools in (TOOLS, None):
        prompt = prompt_of(model, chat, tools=tools)
        assert ("Looks" in prompt, "Rain" in prompt.partition(CALL)[2]) == (bool(tools), True)


def test_a_template_that_writes_one_call_gets_each_with_its_result(scripted):
    call = "{{ raise_exception('One') if loop.index0 }}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}"
    calls = [{"id": name, "function": {"name": name, "arguments": ""}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "ba"]
    chat = [*QUESTION, {"role": "assistant", "content": None, "tool_calls": calls}, *results]
    turns = prompt_of(scripted(chat_template(call)), chat).replace("<|eos|>", "").split("<|turn|>")[2:-1]
    assert turns == ["assistant:<call>a{}", "tool:A", "assistant:<call>b{}", "tool:B"]


def test_system_messages_stay_where_the_template_takes_them(scripted):
    chat = messages(developer="A", user="B", assistant="C", system="D", user_="E")
    first_only = PLAIN.replace("in messages", "in messages if m.role != 'system' or m == messages[0]")
    prompts = [prompt_of(scripted(one), chat).split("<|turn|>")[1:] for one in (PLAIN, first_only, ALTERNATING)]
    assert prompts == [
        ["system:A", "user:B", "assistant:C", "system:D", "user:E"],
        ["system:A", "user:B", "assistant:C", "user:D\n\nE"],
        ["user:A\n\nB", "assistant:C", "user:D\n\nE"],
    ]


def test_an_empty_reply_does_not_end_the_chat(scripted):
    model = scripted(ALTERNATING)
    assert prompt_of(model, messages(user="A", assistant=None, user_="B")) == "<|turn|>user:A\n\nB"
    with pytest.raises(nspeed.InputError, match="Roles must alternate"):
        prompt_of(model, messages(assistant="A"))


def test_half_an_emoji_becomes_a_replacement_character_anywhere(scripted):
    half = "a\ud83d"
    call = {"function": {"name": "look", "arguments": '{"city": "a\\ud83d"}'}}
    chat = [*messages(system=half, user=half + "<"), {"role": "assistant", "tool_calls": [call]}, *messages(tool=half)]
    prompt = prompt_of(scripted(chat_template()), chat, tools=[{"name": "look", "description": half}])
    assert prompt.count("a\ufffd") == 5
    assert "🙂" in prompt_of(scripted(PLAIN), messages(user="\ud83d\ude42"))


def test_only_the_template_makes_control_tokens(scripted):
    model = scripted(chat_template(start="{{ note }}"))

    def controls(text):
        options = {"tools": [{"name": "f", "description": text}], "chat_template_kwargs": {"note": text}}
        ids = model.generate(messages(user=text, tool=text), max_new_tokens=0, **options).prompt_token_ids
        assert model.tokenizer.decode(ids).count(text) == 4
        return [token for token in ids if token in model.tokenizer.added_tokens]

    assert controls("<|eos|><|turn|><tool_call>") == controls("words")


@pytest.mark.parametrize("template", [chat_template(), chat_template().replace("m.content", "m.content | trim")])
@pytest.mark.parametrize("begun", ["It is", "It is \n", "assistant", ""])
def test_the_last_message_can_be_continued(scripted, template, begun):
    model, chat = scripted(template), [*QUESTION, *messages(assistant=begun)]
    assert prompt_of(model, chat, continue_final_message=True) == prompt_of(model) + begun
    assert say(model, " so.", chat, continue_final_message=True).text == " so."


def test_a_thought_or_json_can_be_continued(scripted):
    model = scripted(chat_template(start="<think>", thought="<think>{{ m.reasoning_content }}</think>"))
    for last in ({"content": "<think>Six"}, {"content": None, "reasoning_content": "Six"}):
        result = say(model, " sevens</think>42", [*QUESTION, {"role": "assistant"} | last], continue_final_message=True)
        assert (result.reasoning, result.text) == (" sevens", "42")
        assert model.tokenizer.decode(result.prompt_token_ids).endswith("<think>Six")
    chat = [*QUESTION, *messages(assistant='{"a": ')]
    assert say(model, "1}", chat, continue_final_message=True, json_schema={"type": "object"}).text == "1}"
    with pytest.raises(nspeed.InputError, match="last message that is the assistant's"):
        model.generate(QUESTION, continue_final_message=True)


def test_a_template_of_the_users_own(scripted):
    model = scripted(PLAIN, (["<|turn|>"], ["<own>"]))
    own = "<own>{{ messages[0].content }}{{ more }}<think>"
    options = {"chat_template": own, "chat_template_kwargs": {"more": "!"}}
    result = say(model, "Hm</think>Yes", messages(user="<own>"), **options)
    assert (model.tokenizer.decode(result.prompt_token_ids), result.text) == ("<own><own>!<think>", "Yes")
    assert result.prompt_token_ids.count(model.tokenizer.id_of("<own>")) == 1
    with pytest.raises(nspeed.OptionError, match=r"The chat_template is damaged: .* Correct it"):
        model.generate(QUESTION, chat_template="{% if %}")
    with pytest.raises(nspeed.OptionError, match="cannot set messages"):
        model.generate(QUESTION, chat_template_kwargs={"messages": []})


@pytest.mark.parametrize("fault", ["{{ [].append(1) }}", "{{ raise_exception('No') }}", "{{ 1 / 0 }}"])
def test_a_template_that_fails_on_a_probe_still_chats(scripted, fault):
    assert say(scripted(chat_template(call=fault, thought=fault)), "Fine.").text == "Fine."


@pytest.mark.parametrize(("thought", "probes"), [("", 0), ("<think>{{ m.reasoning_content }}</think>", 3)])
def test_a_plain_chat_probes_no_calls_and_thoughts_only_once(scripted, monkeypatch, thought, probes):
    chats, render = [], rendering.render_template
    monkeypatch.setattr(rendering, "render_template", lambda *given: chats.append(given[1]) or render(*given))
    model = scripted(chat_template(thought=thought))
    chats.clear()
    for _ in range(2):
        model.generate(QUESTION, max_new_tokens=1)
    assert len(chats) == 2 + probes
    assert "tool_calls" not in str(chats)


def test_a_chat_with_an_image_has_tools_variables_and_thoughts(tmp_path):
    vision.llava(tmp_path)
    parts = "m.content if m.content is string else m.content | map(attribute='text', default='<image>') | join"
    own = PLAIN.replace("m.content", parts) + "{{ more }}"
    options = {"tools": TOOLS, "chat_template": own, "chat_template_kwargs": {"more": "<think>"}}
    with nspeed.load(nspeed.convert_model(tmp_path, tmp_path / "m.gguf"), threads=1) as model:
        context = model.generator.prepare(options)
        chat = [{"role": "user", "content": [{"type": "image", "image": vision.picture(1)}]}]
        ids, multimodal, reply = model.generator.chat(context, chat)
        prompt = model.tokenizer.decode(ids)
        assert ("Looks" in prompt, "<image>" in prompt, prompt.endswith("<think>")) == (True, True, True)
        assert multimodal
        assert reply.plan.syntax.open_thought
        assert model.generate(
            "What?", images=vision.picture(1), max_new_tokens=9, **options | {"tools": None}
        ).reasoning


def test_special_tokens_can_be_kept(scripted):
    model = scripted(PLAIN, (["<|turn|>", "<|box|>", "<|/box|>"], []))
    text = "<|box|>10 20<|/box|> a<|turn|>b"
    for prompt in (QUESTION, "Hi"):

        def reply(prompt=prompt, **options):
            return model.generate(prompt, logits_processor=saying(model.tokenizer, text), **options).text

        assert (reply(), reply(skip_special_tokens=False)) == ("10 20 ab", text)
        assert reply(stop_strings="a<|turn|>") == "10 20 "
        assert reply(stop_strings="<|turn|>", skip_special_tokens=False) == "<|box|>10 20<|/box|> a"
