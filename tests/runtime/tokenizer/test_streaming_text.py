import random

import pytest

from nspeed.errors import OptionError
from nspeed.runtime.tokenizer.detokenizer import TextStream
from support.models.tokenizer_folders import KINDS, TEXT, both_tokenizers, tokenizer_folder

SPARE_ROWS = 3
BYTE_KINDS = ("byte_bpe", "byte_fallback")


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return {kind: both_tokenizers(tokenizer_folder(tmp_path_factory.mktemp(kind), kind), SPARE_ROWS) for kind in KINDS}


def run(tokenizer, prompt, ids, stop=()):
    """The pieces, and the number of ids after which the stream had stopped."""
    stream, pieces = TextStream(tokenizer, prompt, stop), []
    for token_id in ids:
        pieces.append(stream.push(token_id))
        if stream.stopped:
            assert stream.push(token_id) == stream.flush() == ""
            return pieces, len(pieces)
    return [*pieces, stream.flush()], None


def added_text(original, prompt, ids):
    before, after = (original.decode(part, skip_special_tokens=True) for part in (prompt, prompt + ids))
    assert after.startswith(before)
    return after[len(before) :]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("prompt_text", ["", "Once upon", "fox</s>" + "</s>" * 20])
def test_pieces_of_random_ids_join_to_the_originals_text(pairs, kind, prompt_text):
    ours, original = pairs[kind]
    prompt, generator = original.encode(prompt_text), random.Random(0)
    likely = original.encode(" ".join(TEXT) + " 🙂🙂 \ufffd 語")
    for _ in range(150):
        ids = []
        for _ in range(generator.randrange(8)):
            start = generator.randrange(len(likely))
            ids += likely[start : start + generator.randrange(6)]
            ids += [generator.randrange(len(original) + SPARE_ROWS) for _ in range(generator.randrange(3))]
        assert "".join(run(ours, prompt, ids)[0]) == added_text(original, prompt, ids)


@pytest.mark.parametrize("kind", BYTE_KINDS)
def test_characters_split_across_tokens_arrive_whole(pairs, kind):
    ours, original = pairs[kind]
    text = "a 👩‍👩‍👧 漢字 नमस्ते and 🙂"
    ids = original.encode(text, add_special_tokens=False)
    assert "\ufffd" in "".join(original.decode([token_id]) for token_id in ids)
    pieces, _ = run(ours, [], ids)
    assert "".join(pieces) == text
    assert sum(map(bool, pieces)) > 5


@pytest.mark.parametrize("kind", BYTE_KINDS)
def test_a_character_that_the_prompt_began_is_completed(pairs, kind):
    ours, original = pairs[kind]
    ids = original.encode("a🙂 fox")
    cut = len(original.encode("a")) + 2
    assert "".join(run(ours, ids[:cut], ids[cut:])[0]) == "🙂 fox"


@pytest.mark.parametrize("kind", BYTE_KINDS)
@pytest.mark.parametrize("prompt_text", ["a\ufffd", "a" + "🙂" * 5])
def test_the_end_of_the_prompt_is_not_repeated(pairs, kind, prompt_text):
    ours, original = pairs[kind]
    prompt, ids = original.encode(prompt_text), original.encode(prompt_text + "語 fox")
    assert "".join(run(ours, prompt, ids[len(prompt) :])[0]) == "語 fox"


@pytest.mark.parametrize("kind", KINDS)
def test_the_text_ends_before_the_earliest_stop_as_soon_as_it_is_complete(pairs, kind):
    ours, original = pairs[kind]
    prompt, generator = original.encode("Once"), random.Random(1)
    stopped = 0
    for _ in range(200):
        text = "".join(generator.choices(["a", "b", "ab", "abcd", " ", "\n", "🙂", " stop", "n", "."], k=12))
        ids = original.encode(text, add_special_tokens=False)
        starts = generator.choices(range(len(text)), k=2)
        stops = [text[start : start + generator.randint(2, 6)] + generator.choice(["", "b"]) for start in starts]
        expected, count = added_text(original, prompt, ids), None
        for length in range(1, len(ids) + 1):
            so_far = added_text(original, prompt, ids[:length])
            if found := [so_far.index(stop) for stop in stops if stop in so_far]:
                expected, count = so_far[: min(found)], length
                break
        pieces, our_count = run(ours, prompt, ids, stops)
        assert ("".join(pieces), our_count) == (expected, count)
        stopped += count is not None
    assert 50 < stopped < 200


def test_a_stop_matches_with_the_special_tokens_and_without(pairs):
    ours, original = pairs["byte_bpe"]
    generator, special = random.Random(2), original.eos_token
    stopped = 0
    for _ in range(400):
        parts = generator.choices(["a", "b", "<", ">", special], k=9)
        whole, start = "".join(parts), generator.randrange(9)
        stops = [whole[start : start + generator.randint(2, 9)] + generator.choice(["", "a"]) for _ in range(2)]
        expected, count = whole.replace(special, ""), None
        for length in range(len(parts), 0, -1):
            # Each character, and whether it is text.
            spelled = [(letter, part != special) for part in parts[:length] for letter in part]
            views = [spelled, [one for one in spelled if one[1]]]
            starts = [(view, "".join(one[0] for one in view).find(s)) for view in views for s in stops]
            if cuts := ["".join(letter for letter, is_text in view[:at] if is_text) for view, at in starts if at >= 0]:
                expected, count = min(cuts, key=len), length
        pieces, our_count = run(ours, original.encode("a"), original.convert_tokens_to_ids(parts), stops)
        assert ("".join(pieces), our_count) == (expected, count)
        stopped += count is not None
    assert 100 < stopped < 400


def test_constrained_text_keeps_the_spaces_that_the_tokenizer_would_clean_up(pairs):
    text, changed = "the fox , the dog .", 0
    for ours, original in pairs.values():
        ids, stream = original.encode(text, add_special_tokens=False), TextStream(ours, [], verbatim=True)
        assert "".join(map(stream.push, ids)) + stream.flush() == original.decode(
            ids, clean_up_tokenization_spaces=False
        )
        changed += "".join(run(ours, [], ids)[0]) != original.decode(ids, clean_up_tokenization_spaces=False)
    assert changed


@pytest.mark.parametrize(
    ("stops", "pieces"),
    [
        (["aab"], ["", "", "a", ""]),
        (["ab", "aab"], ["", "", "a", ""]),
        (["ax"], ["", "a", "a", "ab", "c", ""]),
        (["bcd"], ["a", "a", "a", "", "", "bc"]),
        ("bc", ["a", "a", "a", "", ""]),
    ],
)
def test_only_a_possible_stop_is_held_back(pairs, stops, pieces):
    ours, original = pairs["byte_bpe"]
    assert run(ours, original.encode("a"), original.convert_tokens_to_ids(list("aaabc")), stops)[0] == pieces


@pytest.mark.parametrize(("kind", "token"), [("byte_bpe", "a"), ("byte_bpe", "ÿ"), ("byte_fallback", "<0x41>")])
def test_the_work_grows_in_step_with_the_length(pairs, monkeypatch, kind, token):
    ours, original = pairs[kind]
    decode, decoded = ours.raw_text, []
    monkeypatch.setattr(ours, "raw_text", lambda ids: decoded.append(len(ids)) or decode(ids))
    work = []
    for length in (500, 2000):
        decoded.clear()
        pieces, _ = run(ours, original.encode("fox " * length), original.convert_tokens_to_ids([token] * length), ["z"])
        assert len("".join(pieces)) == length
        work.append(sum(decoded))
    assert work[1] < 4.1 * work[0]


@pytest.mark.parametrize("stop", [[""], [None], [b"a"]])
def test_a_stop_that_is_not_text_is_refused(pairs, stop):
    with pytest.raises(OptionError, match="stop string"):
        TextStream(pairs["byte_bpe"][0], [], stop)
