"""Every name of a pre-tokenizer that llama.cpp has, against what its tokenizer gave. make_splits.py remakes that."""

import json
from pathlib import Path

import numpy as np
import pytest

from nspeed.convert.tokenizer.from_gguf import tokenizer_from_vocabulary
from nspeed.convert.tokenizer.pre_tokenizers import BY_NAME
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from support.telling_vocabulary import TEXTS, piece_lengths, telling_vocabulary

GROUPS = json.loads(Path(__file__).with_name("splits.json").read_text())
SPLITS = {name: dict(zip(TEXTS, row.split(), strict=False)) for names, row in GROUPS.items() for name in names.split()}
# Where llama.cpp only approximates the published tokenizer: the lengths of that one's pieces, in bytes.
OTHER_CASE = {"other case": "2,6,7"}
ANY_CASE = OTHER_CASE | {label: SPLITS["gpt-4o"][label] for label in ("case", "images")}
AYA = {"numbers after spaces": "1,2,1,3,2,1", "numbers before letters": "3,1,2,1,2", "other numbers": "4,2,6"}
APPROXIMATED = {
    **{name: {"other case": "B,2,6,7"} for name in ("tekken", "pixtral", "nemotron-3.5-embed", "tekken-num3")},
    **dict.fromkeys(("gpt-4o", "kanana2", "llama4", "minimax-m2", "talkie"), OTHER_CASE),
    **dict.fromkeys(("inkling2", "granite-embed-multi-97m"), OTHER_CASE),
    **dict.fromkeys(("youtu", "flint"), ANY_CASE),
    **dict.fromkeys(("tiny_aya", "cohere2moe"), ANY_CASE | AYA),
    "kimi-k2": ANY_CASE | {"marks": "18,2"},
    "superbpe": {"other numbers": "6,6"},
    "chatglm-bpe": {"unmerged": SPLITS["glm4"]["unmerged"]},
    # Every digit stands alone.
    "deepseek-llm": {label: SPLITS["deepseek-coder"][label] for label in TEXTS if "numbers" in label},
    # It looks for digits after mapping bytes to characters, so it takes some bytes for such as ² and ½.
    "falcon": {
        "numbers before letters": "3,1,2,1,2",
        "other numbers": "1,1,1,1,8",
        "punctuation": "1,3,1,4,1,4",
        "han": "2,1,3,1,7",
        "thai": "5,1,5",
    },
}


def rebuilt(name, **more):
    tokens, types, merges = telling_vocabulary(name)
    metadata = {keys.MODEL: "gpt2", keys.PRE_TOKENIZER: name, keys.TOKENS: tokens, keys.MERGES: merges}
    metadata |= {keys.TOKEN_TYPES: np.array(types, np.int32), keys.BOS_ID: 0, keys.EOS_ID: 0, **more}
    return Tokenizer(metadata | tokenizer_from_vocabulary(metadata))


def test_the_names_are_llama_cpps():
    assert SPLITS.keys() == BY_NAME.keys()


@pytest.mark.parametrize("name", BY_NAME)
def test_texts_are_split_as_in_llama_cpp(name):
    tokenizer = rebuilt(name, **{"tokenizer.ggml.unknown_token_id": 0} if name == "soprano" else {})
    found = {label: piece_lengths(tokenizer.encode(text), name) for label, text in TEXTS.items()}
    assert found == SPLITS[name] | APPROXIMATED.get(name, {})


@pytest.mark.parametrize(
    ("architecture", "meant"),
    [("gptoss", "gpt-4o"), ("mistral3", "tekken"), ("olmo3", "dbrx"), ("qwen3vl", "qwen2"), ("llama", "default")],
)
def test_the_default_is_the_architectures_own_rule_or_comes_with_a_warning(caplog, architecture, meant):
    tokenizer = rebuilt("default", **{"general.architecture": architecture})
    assert ("llama.cpp's general rule" in caplog.text) == (meant == "default")
    assert list(map(tokenizer.encode, TEXTS.values())) == list(map(rebuilt(meant).encode, TEXTS.values()))


@pytest.mark.parametrize(("kind", "name"), [("gemma4", "default"), ("llama", "gemma4")], ids=["llama.cpp", "Ollama"])
def test_gemma_4s_kind_needs_no_name_and_always_has_bos(kind, name):
    tokenizer = rebuilt("gemma4", **{keys.MODEL: kind, keys.PRE_TOKENIZER: name, keys.ADD_BOS: False})
    for label, text in TEXTS.items():
        assert piece_lengths(ids := tokenizer.encode(text), "gemma4") == SPLITS["gemma4"][label]
        assert tokenizer.decode(ids[1:]) == text


def test_a_file_may_ask_for_a_space_before_the_first_word():
    plain, spaced = rebuilt("domyn-small"), rebuilt("domyn-small", **{keys.PREPEND_SCHEME: "first"})
    assert spaced.encode("b<s>b") == plain.encode(" b<s>b")
    assert spaced.decode(spaced.encode("b")) == "b"
