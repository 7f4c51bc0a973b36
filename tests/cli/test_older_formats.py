import struct
from pathlib import Path

import pytest

from support.commands import assert_refused


@pytest.mark.parametrize("magic", [0x67676D6C, 0x67676D66, 0x67676A74], ids=["GGML", "GGMF", "GGJT"])
@pytest.mark.parametrize("command", [["run", "-p", "Hi", "-m"], ["quantize"], ["inspect"]], ids=lambda args: args[0])
def test_a_file_in_an_older_format_is_not_taken_for_a_torch_file_of_that_suffix(command, magic):
    Path("ne-f32.bin").write_bytes(struct.pack("<II4000x", magic, 1))
    assert_refused([*command, "ne-f32.bin"], 1, "ne-f32.bin", "Convert the checkpoint again")
