import pytest

from nspeed.errors import InputError, ModelFileError
from support.models.tokenizer_folders import KINDS, TEMPLATE, both_tokenizers, tokenizer_folder

CHAT = [
    {"role": "system", "content": "Be <brief> & kind"},
    {"role": "user", "content": "Würde 人?"},
    {"role": "assistant", "content": "Fox", "reasoning": "Hm"},
    {"role": "user", "content": " And?\n"},
]


def assert_same(ours, original, chat=CHAT):
    for prompt in (True, False):
        expected = original.apply_chat_template(chat, add_generation_prompt=prompt, return_dict=False)
        assert ours.encode_chat(chat, add_generation_prompt=prompt) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_chat_has_the_originals_ids_and_one_bos(tmp_path, kind):
    ours, original = both_tokenizers(tokenizer_folder(tmp_path, kind))
    assert_same(ours, original)
    assert ours.encode_chat(CHAT).count(ours.bos_token_id) == 1


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ m.content }}{% endfor %}",
        "  {% for m in messages %}\n    {% if m.role == 'user' %}\n{{ m.content }}\n {% endif %}\n{% endfor %}\n",
        "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}{% break %}{% endfor %}",
        "{{ messages | tojson }} {{ messages[1] | tojson(indent=1, sort_keys=true, ensure_ascii=true) }}",
        "{% for m in messages %}{% generation %}{% set x = 1 %}{{ m.content }}{% endgeneration %}{{ x }}{% endfor %}",
        "{% set n = namespace(a=0) %}{% for m in messages %}{% set n.a = n.a + 1 %}{% endfor %}{{ n.a }}",
        "{{ strftime_now('%Y') }} {{ tools is none }} {{ documents }} {{ unk_token }} {{ pad_token is defined }}",
    ],
)
def test_templates_get_what_transformers_offers(tmp_path, template):
    assert_same(*both_tokenizers(tokenizer_folder(tmp_path, chat_template=template)))


def test_tool_calls_and_lists_of_parts_reach_the_template(tmp_path):
    chat = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]},
    ]
    assert_same(*both_tokenizers(tokenizer_folder(tmp_path, chat_template="{{ messages | tojson }}")), chat)


@pytest.mark.parametrize(
    "content", ["m.content", "m.content | trim", "'>' + m.content", "m.content if m.content is string else ''"]
)
def test_a_template_that_takes_only_text_gets_the_parts_joined(tmp_path, content):
    template = "{% for m in messages %}{{ " + content + " }}{% endfor %}"
    ours, original = both_tokenizers(tokenizer_folder(tmp_path, chat_template=template))
    parts = [{"type": "text", "text": "Hi"}, {"type": "text", "text": "fox"}]
    expected = original.apply_chat_template([{"role": "user", "content": "Hi\nfox"}], return_dict=False)
    assert ours.encode_chat([{"role": "user", "content": parts}]) == expected
    with pytest.raises(InputError, match=r"Message 1 .* not text"):
        ours.encode_chat([{"role": "user", "content": [*parts, {"type": "image"}]}])


def test_a_jinja_file_wins_over_the_config(tmp_path):
    (tokenizer_folder(tmp_path) / "chat_template.jinja").write_text("{{ messages[0].role }}!")
    ours, original = both_tokenizers(tmp_path)
    assert ours.decode(ours.encode_chat(CHAT)) == "system!"
    assert_same(ours, original)


def test_the_default_of_several_named_templates_is_used(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": TEMPLATE}]
    assert_same(*both_tokenizers(tokenizer_folder(tmp_path, chat_template=named)))


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        (None, InputError, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", InputError, "refuses these messages: 'Roles must alternate"),
        ("{{ messages[9].role + 1 }}", InputError, "cannot render"),
        ("{% if %}", ModelFileError, "template is damaged"),
        ("{{ messages.__class__.__mro__ }}", ModelFileError, "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", ModelFileError, "unsafe"),
        ("{{ messages.pop() }}", ModelFileError, "unsafe"),
    ],
)
def test_a_template_that_fails_is_explained(tmp_path, template, error, message):
    ours, _ = both_tokenizers(tokenizer_folder(tmp_path, chat_template=template))
    with pytest.raises(error, match=message):
        ours.encode_chat(CHAT)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "one or more messages"),
        ("Hi", "one or more messages"),
        (CHAT[0], "one or more messages"),
        (["Hi"], 'Message 1 .* no "role"'),
        ([CHAT[0], {"role": "user", "text": "Hi"}], 'Message 2 .* "content"'),
        ([{"role": "user", "content": 5}], '"content"'),
        ([{"role": "user", "content": "Hi", "extra": object()}], "only JSON data"),
        ([{"role": "user", "content": "\ud83d"}], "lone surrogate"),
    ],
)
def test_malformed_messages_are_explained(tmp_path, messages, message):
    ours, _ = both_tokenizers(tokenizer_folder(tmp_path))
    with pytest.raises(InputError, match=message):
        ours.encode_chat(messages)
