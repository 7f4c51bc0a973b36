"""nspeed run MODEL [MESSAGE]."""

from support.commands import assert_refused, ns_json

SHORT = "-n", 3, "-t", 1


def tokens(*args, **stdin):
    return [(one["prompt_token_ids"], one["token_ids"]) for one in ns_json("run", *args, *SHORT, **stdin)["results"]]


def test_a_message_is_a_chat_and_p_stays_raw(f32_file):
    chat, raw = tokens("-m", f32_file, "--chat", "-p", "Hello"), tokens("-m", f32_file, "-p", "Hello")
    assert tokens(f32_file, "Hello") == tokens("-m", f32_file, "Hello") == chat != raw
    assert tokens(f32_file, "-p", "Hello") == raw


def test_no_message_is_a_conversation(f32_file):
    found = tokens(f32_file, input="Hello\nAgain\n")
    assert len(found) == 2
    assert found == tokens("-m", f32_file, "-i", input="Hello\nAgain\n")


def test_a_model_or_a_prompt_is_given_once(f32_file):
    assert_refused(["run", f32_file, "Hello", "-p", "Hello"], 2, "MESSAGE")
    assert_refused(["run", f32_file, "Hello", "-m", f32_file], 2, "once")
