from types import SimpleNamespace

import pytest

from nspeed import InputError
from nspeed.runtime.padding import without_padding

BOS, EOS, END_OF_TURN, PAD = 1, 2, 3, 4

# As in Llama 3, the id 0 is text.
MODEL = SimpleNamespace(
    tokenizer=SimpleNamespace(
        bos_token_id=BOS,
        eos_token_ids=(EOS, END_OF_TURN),
        pad_token_id=PAD,
        encode=lambda text: [BOS],
        decode=lambda ids, skip_special_tokens: "!",
    )
)


@pytest.mark.parametrize(
    ("rows", "pad_id", "expected"),
    [
        ([[PAD, 7, EOS], [7, 8, EOS], [7, 8, 9]], None, [[7, EOS], [7, 8, EOS], [7, 8, 9]]),
        ([[7, 8, PAD], [7, PAD, PAD]], None, [[7, 8], [7]]),
        ([[-1, 7, 8], [7, -1, -1]], None, [[7, 8], [7]]),
        ([[EOS, EOS, 7], [7, 8, END_OF_TURN]], None, [[7], [7, 8, END_OF_TURN]]),
        ([[EOS, EOS, 7], [7, 8, EOS]], None, [[7], [7, 8, EOS]]),
        ([[7, 8, EOS], [7, EOS, EOS]], None, [[7, 8, EOS], [7, EOS]]),
        ([[7, 8, 9], [7, 0, 0]], 0, [[7, 8, 9], [7]]),
        ([[7, 8, EOS], [7, 0, 0]], PAD, [[7, 8, EOS], [7, 0, 0]]),
    ],
    ids=["eos-beside-pad", "every-row", "both-sides", "another-eos", "eos-opposite", "one-eos-each", "named", "absent"],
)
def test_only_the_padding_is_taken_off(rows, pad_id, expected):
    assert without_padding(rows, MODEL, pad_id) == expected


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([[7, 8, 9], [7, 0, 0]], "pad_token_id to 0"),
        ([[EOS, 7, 8], [7, 8, END_OF_TURN]], "Both 2 and 3"),
        ([[EOS, 7, 8], [7, 8, EOS]], "left or on the right"),
    ],
)
def test_padding_that_may_be_part_of_a_prompt_is_refused(rows, words):
    with pytest.raises(InputError, match=words):
        without_padding(rows, MODEL)
