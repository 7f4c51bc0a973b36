import json
import os
import sys

import pytest
from transformers import AutoTokenizer

import nspeed
from nspeed.cli.run.interactive import Conversation
from support.commands import assert_refused, ns, ns_json, ns_ok
from support.models.checkpoints import tiny_checkpoint

UP, LEFT, ALT_ENTER = "\x1b[A", "\x1b[D", "\x1b\r"
READY = "\x1b[?2004h"  # The editor turns bracketed paste on once it reads the keys.


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return AutoTokenizer.from_pretrained(checkpoint)


def chat_ids(tokenizer, *texts, system=None):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    opening = [] if system is None else [{"role": "system", "content": system}]
    return tokenizer.apply_chat_template(opening + messages, add_generation_prompt=True)["input_ids"]


def test_each_turn_holds_the_earlier_ones_and_reuses_their_cache(f32_file, tokenizer):
    args = ["run", "-m", f32_file, "-t", 1, "-i", "-n", 6, "--system", "Be brief.", "-p", "Hello"]
    typed = "\r\nAnd then?\r\n/clear\r\nAnew\r\n/exit\r\nNever read\r\n".encode("utf-8-sig")
    document = ns_json(*args, input=typed)
    first, second, third = results = document["results"]
    assert second["prompt_token_ids"] == chat_ids(tokenizer, "Hello", first["text"], "And then?", system="Be brief.")
    assert third["prompt_token_ids"] == chat_ids(tokenizer, "Anew", system="Be brief.")
    assert document["timings_by_prompt"][1]["reused_tokens"] >= len(first["prompt_token_ids"])
    assert ns_ok(*args, input=typed).stdout_bytes.decode() == "".join(f"{one['text']}\n\n" for one in results)


def test_a_full_context_loses_its_oldest_turns_and_keeps_the_system_message(f32_file, tokenizer):
    questions = [f"Question {number}" for number in range(12)]
    args = ["run", "-m", f32_file, "-t", 1, "-i", "-n", 4, "-c", 160, "--system", "Be brief.", "--json"]
    output = ns_ok(*args, input="\n".join(questions))
    results = json.loads(output.stdout)["results"]
    assert [len(result["token_ids"]) for result in results] == [4] * 12
    said = [text for question, result in zip(questions, results, strict=True) for text in (question, result["text"])]
    endings = [chat_ids(tokenizer, *said[start:-1], system="Be brief.") for start in range(2, len(said) - 2, 2)]
    assert results[-1]["prompt_token_ids"] in endings
    assert "forgets the oldest turns" in output.stderr


@pytest.mark.parametrize("held", [9, 200])
def test_the_turns_that_fill_half_of_the_context_are_kept_and_found_in_few_tries(
    f32_file, tokenizer, held, monkeypatch
):
    said, tries = [text for number in range(held) for text in (f"Question {number}", "Yes")], []
    endings = [chat_ids(tokenizer, *said[-2 * kept :], "Why?") for kept in range(1, 10)]
    context = len(endings[-1])
    with nspeed.load(f32_file, threads=1, context_length=context) as model:
        conversation, chat = Conversation(model, [], {"max_new_tokens": 1}), model.generator.chat
        conversation._turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said)]
        monkeypatch.setattr(model.generator, "chat", lambda *given, **more: tries.append(1) or chat(*given, **more))
        result = conversation.reply("Why?", lambda piece: None)
    assert result.prompt_token_ids == [ids for ids in endings if len(ids) <= context // 2][-1]
    assert len(tries) <= 4 + held.bit_length()


def test_a_script_is_told_of_a_message_that_cannot_fit(f32_file):
    result = ns("run", "-m", f32_file, "-i", "-c", 40, input="x" * 99)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "context holds 40" in result.stderr


def test_a_model_without_a_template_is_refused_at_once(tmp_path):
    (tiny_checkpoint(tmp_path / "base") / "chat_template.jinja").unlink()
    assert_refused(["run", "-m", nspeed.convert_model(tmp_path / "base"), "-i"], 1, "no chat template")


class Terminal:
    """ns-run -i on a pseudo-terminal. Its JSON tells what the model was asked."""

    def __init__(self, pexpect, *flags):
        self._end = pexpect.EOF
        self.screen = pexpect.spawn(
            sys.executable,
            ["-m", "nspeed", "run", "-i", "--json", "-t", "1", *map(str, flags)],
            env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
            encoding="utf-8",
            timeout=60,
        )

    def type(self, keys):
        self.screen.expect_exact(READY)
        self.screen.send(keys)

    def finish(self):
        self.type("\x04")
        self.screen.expect(self._end)
        assert self.screen.wait() == 0
        output = self.screen.before
        return json.loads(output[output.index('{"results"') :])["results"]


@pytest.fixture
def terminal():
    if sys.platform == "win32":
        pytest.skip("Windows has no pseudo-terminals of this kind")
    import pexpect

    opened = []
    yield lambda *flags: opened.append(Terminal(pexpect, *flags)) or opened[-1]
    for one in opened:
        one.screen.close(force=True)


def test_lines_can_be_edited_recalled_pasted_and_dropped(terminal, f32_file, tokenizer):
    session = terminal("-m", f32_file, "-n", 2, "-c", 200)
    session.type(f"Hllo{LEFT * 3}e\r")
    session.type("dropped\x03")
    session.type("")
    session.screen.expect_exact(">")  # The history is loaded when the prompt is first drawn.
    session.screen.send(f"{UP} you\r")
    session.type(f"\x1b[200~{'x' * 300}\x1b[201~\r")
    session.screen.expect_exact("Shorten it")
    session.type(f"\x1b[200~one\rtwo\x1b[201~{ALT_ENTER}three\r")
    first, second, third = session.finish()
    said = ["Hello", first["text"], "Hello you", second["text"], "one\ntwo\nthree"]
    assert third["prompt_token_ids"] == chat_ids(tokenizer, *said)


def test_ctrl_c_stops_the_reply_and_the_conversation_goes_on(terminal, f32_file):
    # The pattern has no end, and the context rolls on, so only Ctrl-C ends a reply.
    session = terminal("-m", f32_file, "-n", -1, "--keep", 0, "--regex", "(abc)+", "--min_new_tokens", 10**9)
    for _ in range(2):
        session.type("Hello\r")
        session.screen.expect_exact("abcabc")
        session.screen.sendintr()
    assert session.finish() == []


def test_an_interrupted_reply_is_remembered_as_far_as_it_was_written(f32_file, tokenizer):
    def interrupt(piece):
        written.append(piece.text)
        raise KeyboardInterrupt

    written = []
    with nspeed.load(f32_file, threads=1) as model:
        conversation = Conversation(model, [], {"max_new_tokens": 8})
        with pytest.raises(KeyboardInterrupt):
            conversation.reply("Hello", interrupt)
        result = conversation.reply("Go on", lambda piece: None)
    assert result.prompt_token_ids == chat_ids(tokenizer, "Hello", *written, "Go on")
