"""The windows that come from the package's own corpus."""

import json
import re
from collections import Counter

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, processors

from nspeed.errors import InputError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.quantize.calibration import corpus, text
from nspeed.quantize.calibration.corpus.chats import templated, transcript
from nspeed.quantize.calibration.text import SHARES, calibration_windows, held_out_windows
from nspeed.quantize.options import USUAL_WINDOWS, QuantizeOptions
from nspeed.runtime.tokenizer.tokenizer import Tokenizer

UNKNOWN, BOS, EOS, TURN, END = range(5)
SPECIAL = ["<unk>", "<bos>", "<eos>", "<turn>", "<end>"]
TURNS = "<bos>{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
OFFER = "{% if tools %}<turn>offer\n{{ tools | tojson }}<end>{% endif %}"
CALLS = "{% for call in m.tool_calls %}CALL {{ call.function | tojson }}{% endfor %}"
TEMPLATES = {
    "skips tools": TURNS,
    "skips calls": TURNS.replace("<bos>", "<bos>" + OFFER),
    "takes tools": TURNS.replace("<end>", CALLS + "<end>").replace("<bos>", "<bos>" + OFFER),
    "skips system": TURNS.replace("in messages", "in messages if m.role != 'system'"),
    "alternates": TURNS.replace(
        "<turn>", "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('No') }}{% endif %}<turn>"
    ),
}
CHATS = corpus.documents("chats")


def spelled(document):
    return document if isinstance(document, str) else transcript(document)


ALL_TEXT = [spelled(one) for kind in SHARES for one in corpus.documents(kind)]
LETTERS = sorted(set("".join(ALL_TEXT + list(map(spelled, corpus.held_out_documents())))))


def tokenizer_of(template=TURNS, letters=LETTERS, frame="<bos> $A"):
    """It has a token for each letter, so that windows are easy to read back."""
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *letters])}
    backend = Backend(models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(SPECIAL)
    backend.post_processor = processors.TemplateProcessing(frame, special_tokens=[("<bos>", BOS), ("<eos>", EOS)])
    return Tokenizer({keys.TOKENIZER_JSON: backend.to_str(), keys.CHAT_TEMPLATE: template or ""})


def windows_of(tokenizer, count=24, length=512, **options):
    return calibration_windows(QuantizeOptions(method="gptq", calib_iters=count, **options), tokenizer, length)


@pytest.mark.parametrize("template", [TURNS, None])
def test_each_prefix_keeps_to_the_shares(monkeypatch, template):
    """Each kind is written in a digit of its own here, in documents of very different lengths."""
    digits = dict(zip(SHARES, "123456", strict=True))

    def documents(kind):
        texts = [digits[kind] * (3000 if kind == "languages" else 200 + 37 * number % 150) for number in range(40)]
        return [{"messages": [{"role": "user", "content": one}]} for one in texts] if kind == "chats" else texts

    monkeypatch.setattr(text, "documents", documents)
    tokenizer, seen = tokenizer_of(template), Counter()
    for count, window in enumerate(windows_of(tokenizer, 64), 1):
        seen.update(tokenizer.decode(window))
        for kind, digit in digits.items():
            # A kind may be a document ahead or behind, and the framing takes a little.
            assert abs(seen[digit] - SHARES[kind] * 512 * count) < 350 + 0.01 * 512 * count
    assert count == 64


def test_the_corpus_has_each_share_of_the_longest_usual_run():
    """Few tokenizers get by with less than a token for each word and each run of signs."""
    split = pre_tokenizers.ByteLevel().pre_tokenize_str
    for kind, share in SHARES.items():
        if kind != "languages":  # Some of those have no spaces, and all take several tokens a word.
            count = sum(len(split(spelled(one))) for one in corpus.documents(kind))
            assert count > share * 512 * max(USUAL_WINDOWS.values()), kind


def test_a_seed_fixes_the_order_and_fewer_windows_are_a_prefix():
    tokenizer = tokenizer_of()
    first = windows_of(tokenizer)
    assert windows_of(tokenizer, 5) == first[:5]
    assert sum(window not in first for window in windows_of(tokenizer, calib_seed=1)) > len(first) / 2


@pytest.mark.parametrize("length", [8, 33, 512, 2048])
@pytest.mark.parametrize("frame", ["<bos> $A", "$A <eos>", "$A"])
def test_windows_are_full_and_framed(length, frame):
    tokenizer = tokenizer_of(None, frame=frame)
    windows, held_out = windows_of(tokenizer, 12, length), held_out_windows(tokenizer, length)
    assert [len(window) for window in windows] == [length] * 12
    assert max(map(len, held_out)) == min(length, 256)
    assert 1024 <= sum(map(len, held_out)) < 1200
    for window in windows + held_out:
        assert (window[0] == BOS, window[-1] == EOS) == ("<bos>" in frame, "<eos>" in frame)
        assert not {BOS, EOS} & set(window[1:-1])


def test_a_chat_starts_a_window_or_follows_another():
    windows = windows_of(tokenizer_of(), 8, 8192)
    before_chats = [window[at - 1] for window in windows for at in range(1, len(window)) if window[at] == BOS]
    assert set(before_chats) == {END}
    assert all(window[:2] == [BOS, TURN] for window in windows if TURN in window)


def test_a_short_window_is_not_spent_on_a_preamble():
    tokenizer = tokenizer_of("You are a model with a long preamble. " + TURNS)
    assert windows_of(tokenizer, 40, 32) == windows_of(tokenizer_of(None), 40, 32)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_loses_nothing_of_a_chat(name, capfd):
    tokenizer = tokenizer_of(TEMPLATES[name])
    for chat in CHATS:
        shown = tokenizer.decode(templated(tokenizer, chat))
        calls = [call["function"] for message in chat["messages"] for call in message.get("tool_calls", ())]
        assert all(message["content"] in shown for message in chat["messages"])
        assert all(json.dumps(call, ensure_ascii=False) in shown for call in calls)
        assert all(tool["function"]["description"] in shown for tool in chat.get("tools", ()))
        assert ("<turn>offer" in shown) == bool(calls and name in ("takes tools", "skips calls"))
        assert ("CALL" in shown) == bool(calls and name == "takes tools")
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("template", ["{{ raise_exception('No') }}", "{% if", "{{ 1 / 0 }}", "a constant"])
def test_an_unusable_template_counts_as_none(template, capfd, caplog):
    tokenizer = tokenizer_of(template)
    windows = windows_of(tokenizer)
    assert windows == windows_of(tokenizer_of(None))
    assert any("User: " in tokenizer.decode(window) for window in windows)
    assert capfd.readouterr().err == caplog.text == ""


def test_a_template_that_reads_the_clock_gets_a_fixed_date():
    tokenizer = tokenizer_of("{% macro day() %}{{ strftime_now('%d %m %Y') }}{% endmacro %}{{ day() }}" + TURNS)
    assert tokenizer.decode(templated(tokenizer, CHATS[0])).startswith("14 03 2025")


def test_scripts_that_the_tokenizer_lacks_are_left_out():
    tokenizer = tokenizer_of(letters=[letter for letter in LETTERS if letter.isascii()])
    windows = windows_of(tokenizer, 64)
    assert len(windows) == 64
    assert max(window.count(UNKNOWN) for window in windows) < 0.1 * 512


def test_a_tokenizer_that_spells_none_of_it_is_told_to_bring_text():
    with pytest.raises(InputError, match=r"cannot spell.*calib"):
        windows_of(tokenizer_of(letters=["a"]))


def test_running_out_is_reported_only_for_a_number_that_was_asked_for(caplog):
    tokenizer = tokenizer_of()
    usual = windows_of(tokenizer, None, 8192)
    assert len(usual) < USUAL_WINDOWS["gptq"]
    assert caplog.text == ""
    assert windows_of(tokenizer, 1000, 8192) == usual
    assert f"only {len(usual)} of the 1000 windows" in caplog.text


def test_no_passage_is_both_held_out_and_calibrated_on():
    def passages(texts):
        words = [re.findall(r"\w+", one.lower()) for one in texts]
        return {tuple(one[at : at + 8]) for one in words for at in range(len(one) - 7)}

    tokenizer = tokenizer_of()
    held_out = held_out_windows(tokenizer, 512)
    assert [len(window) for window in held_out] == [256] * 4
    assert sum(TURN in window for window in held_out) == 1
    calibrated = passages([*ALL_TEXT, *map(tokenizer.decode, windows_of(tokenizer, 1000))])
    assert not calibrated & passages([*map(tokenizer.decode, held_out), *map(spelled, corpus.held_out_documents())])
    assert len(set(ALL_TEXT)) == len(ALL_TEXT)


def test_a_users_text_takes_the_place_of_the_corpus(tmp_path):
    (tmp_path / "own.txt").write_text("abcdefg" * 20)
    tokenizer = tokenizer_of()
    windows = windows_of(tokenizer, 2, 8, calib=str(tmp_path / "own.txt"))
    assert [tokenizer.decode(window, False) for window in windows] == ["<bos>abcdefg"] * 2
