import numpy as np
import pytest

from nspeed.errors import ModelFileError
from nspeed.formats.gguf.metadata import get_bool, get_float, get_int, get_ints, get_str


@pytest.mark.parametrize(
    ("get", "stored", "expected"),
    [
        (get_str, "", ""),
        (get_int, np.uint64(0), 0),
        (get_float, np.float32(0.5), 0.5),
        (get_float, np.uint32(2), 2.0),
        (get_bool, np.False_, False),
        (get_ints, np.array([1, -2], np.int8), [1, -2]),
    ],
)
def test_values_come_back_as_plain_python(get, stored, expected):
    assert repr(get({"key": stored}, "key", "default")) == repr(expected)


@pytest.mark.parametrize(
    ("get", "stored"),
    [(get_str, ["a"]), (get_int, True), (get_int, 1.0), (get_float, "1"), (get_bool, 1), (get_ints, np.ones(2))],
)
def test_a_wrong_type_names_the_key_even_with_a_default(get, stored):
    with pytest.raises(ModelFileError, match="key size is not"):
        get({"size": stored}, "size", None)


def test_a_missing_key_needs_a_default():
    assert get_int({}, "size", None) is None
    with pytest.raises(ModelFileError, match="lacks the key size"):
        get_int({}, "size")
