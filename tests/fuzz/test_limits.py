"""A file past a limit, or just within it and wrong at its end, is refused quickly and in little memory."""

import json
import re
import struct
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest
from fuzz.drafts import Draft, Stored
from fuzz.graph_files import doubled, entry, model, node
from fuzz.seed_families import foreign_model

from nspeed import limits
from support.weights.gguf_files import key, packed_file, tensor

LOADER = """
import json, resource, sys, time
import nspeed, nspeed.convert.families as families
nspeed.load, families.model_types()
resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
for path in sys.argv[1:]:
    start, message = time.process_time(), "It loaded."
    try:
        nspeed.load(path, threads=1)
    except nspeed.ModelFileError as error:
        message = str(error)
    print(json.dumps([message, time.process_time() - start]))
"""


def sparse(*pieces):
    """Writes bytes, with a hole of zeros for each number."""

    def write(path):
        with path.open("wb") as file:
            for piece in pieces:
                file.seek(piece, 1) if isinstance(piece, int) else file.write(piece)
            file.truncate()

    return write


def header(keys=0, tensors=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def text(name, size):
    return key(name, 8, struct.pack("<Q", size)), size


def array(name, kind, count, size):
    return key(name, 9, struct.pack("<IQ", kind, count)), size


def graph(document):
    return Draft({"nspeed.graph": document}).write


def foreign(family, name, value):
    draft = foreign_model(Random(0), family)
    draft.metadata[f"{draft.metadata['general.architecture']}.{name}"] = value
    return draft.write


def attention(heads):
    return node("attention", 10, 10, 10, heads=heads, kv_heads=heads, scale=1)


def experts(count, used):
    weights, attrs = dict.fromkeys(("router", "gate", "down"), "one"), {"kind": "relu", "scoring": "softmax"}
    mixture = node("experts", 1, used=used, normalize=True, **attrs) | {"weights": weights | {"down": "stack"}}
    return model(mixture, shapes={"stack": (count, 1, 1)}).write


def past_limits():
    """(a part of the message, what writes the file)"""
    yield "keys, and the limit", sparse(header(keys=limits.MAX_KEYS + 1))
    yield "tensors, and the limit", sparse(header(tensors=limits.MAX_TENSORS + 1))
    yield "bytes for a, and the limit", sparse(header(1), *text(b"a", limits.MAX_TEXT_BYTES + 1))
    yield "bytes for a, and the limit", sparse(header(1), *array(b"a", 0, limits.MAX_ARRAY_BYTES + 1, 1 << 25))
    yield (
        "texts in its arrays",
        sparse(header(2), *array(b"a", 8, 1, 8), *array(b"b", 8, limits.MAX_LISTED_TEXTS, 1 << 25)),
    )
    texts = [piece for name in (b"a", b"b") for piece in text(name, limits.MAX_TEXT_BYTES)]
    yield "header claims more", sparse(header(2), *texts)
    yield (
        "rows and 4,194,304 columns",
        sparse(packed_file(tensors=[tensor(dimensions=(1 << 30, 1), ggml_type=2)]), 1 << 30),
    )
    yield "limit of 1,024 parts", Draft({"split.count": 2**31}).write
    yield "characters, and the limit", graph(" " * (limits.MAX_JSON_LENGTH + 1))
    yield "commas and quotes, and the limit", graph("[" + "[]," * limits.MAX_JSON_MARKS)
    yield "levels, and the limit", Draft({"nspeed.weights": "[" * 10**6}).write
    yield "context length", model(context_length=2**31).write
    yield "entries, and the limit", model(others={str(name): entry() for name in range(limits.MAX_ENTRIES)}).write
    yield "nodes, and the limit", model(*[{"op": "tokens"}] * limits.MAX_NODES).write
    yield "columns, and the limit", model(*doubled(19)).write
    yield "numbers for each token", model(*doubled(18)).write
    yield "heads, and the limit", model(*doubled(9), attention(2 * limits.MAX_HEADS)).write
    yield "values in a head, and the limit", model(*doubled(9), attention(4)).write
    yield "taps, and the limit", model(node("unfold", 1, taps=limits.MAX_TAPS + 1)).write
    yield "experts, and the limit", experts(limits.MAX_EXPERTS + 1, 1)
    yield "experts for each token, and the limit", experts(limits.MAX_EXPERTS, limits.MAX_USED_EXPERTS + 1)
    yield "block_count", foreign("jamba", "block_count", 2**31)
    yield "head_count", foreign("bloom", "attention.head_count", 2**31)
    yield "not valid as a name", foreign("llama", "rope.scaling.type", "x" * 10**6)
    yield "key_length", foreign("gemma3_text", "attention.key_length", 2**31)


def within_limits():
    yield "only metadata", sparse(header(1), *array(b"a", 8, limits.MAX_LISTED_TEXTS, 8 * limits.MAX_LISTED_TEXTS))
    yield "only metadata", Draft({f"{number:01000}": 1 for number in range(limits.MAX_KEYS)}).write
    yield "no architecture", Draft({}, dict.fromkeys(map(str, range(limits.MAX_TENSORS)), Stored.noise((1,)))).write
    start, size = text(b"nspeed.graph", limits.MAX_TEXT_BYTES)
    other = text(b"a", limits.MAX_TEXT_BYTES - 100)
    yield "characters, and the limit", sparse(header(2), *other, start, size - 4, "🙂".encode())
    yield "expected dict", graph("[" + "[[[[[[[[]]]]]]]]," * (limits.MAX_JSON_MARKS // 17 - 1) + "0]")
    yield "columns, and", model(node("concat", *[1] * (limits.MAX_JSON_MARKS - 200))).write
    yield "does not precede", model(*[{"op": "tokens"}] * (limits.MAX_NODES - 3), node("concat", 2**20)).write


def refusal_times(folder, cases):
    cases = list(cases)
    paths = [folder / f"{number}.gguf" for number in range(len(cases))]
    for path, (_, write) in zip(paths, cases, strict=True):
        write(path)
    lines = subprocess.run(
        [sys.executable, "-c", LOADER, *paths], stdout=subprocess.PIPE, check=True
    ).stdout.splitlines()
    results = [(expected, *json.loads(line)) for (expected, _), line in zip(cases, lines, strict=True)]
    assert [(expected, message) for expected, message, _ in results if expected not in message] == []
    print(*(f"{seconds:.2f} s: {expected}" for expected, _, seconds in results), sep="\n")
    return [seconds for _, _, seconds in results]


def test_a_file_past_a_limit_is_refused_within_a_second_and_a_gigabyte(tmp_path):
    assert max(refusal_times(tmp_path, past_limits())) < 1


@pytest.mark.slow
def test_the_worst_files_within_the_limits_take_a_few_seconds_and_less_than_a_gigabyte(tmp_path):
    assert max(refusal_times(tmp_path, within_limits())) < 5


def test_the_manual_states_each_limit():
    manual = (Path(__file__).parents[2] / "docs" / "file-format.md").read_text(encoding="utf-8")
    stated = dict(re.findall(r"\| `((?:MAX|FREE)_\w+)` \| ([\d,]+) \|", manual))
    assert stated == {name: f"{value:,}" for name, value in vars(limits).items() if name.isupper()}
