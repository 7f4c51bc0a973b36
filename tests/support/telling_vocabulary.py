"""A vocabulary in which any stretch of `TEXTS` merges into one token, so that the ids show where a text was split."""

import functools

from tokenizers import pre_tokenizers

TEXTS = {
    "contractions": "It's we'LL 'dog",
    "case": "getHTTPName aB",
    "other case": "дЖук ÉÉé",
    "numbers": "1234567 x12,34",
    "numbers after spaces": "a  1234 \t5",
    "numbers before letters": "1234ab 56",
    "other numbers": "½²٣٤٥٦",
    "spaces": "a       b  ",
    "wide spaces": "a\u00a0\u00a0b\u2003",
    "lines": "a \n\n b\r\n\t\nc",
    "symbols": "a.\n\n/b ->(c)",
    "more symbols": "$x+=`y`|~ ?!",
    "punctuation": "a\u2026b\u201c\uff0c\u3002",
    "han": "a你好のカb",
    "hangul": "한글 ㄅa가",
    "thai": "aกเกb",
    "marks": "नमस्ते x",
    "joiners": "a\u200cb[\u200cc<\u200c",
    "emoji": "a🙂 🙂b",
    "images": "aIMGIMGABZb",
    "unmerged": "zq",
}
# Their tokens hold characters, and the others' hold bytes.
OVER_CHARACTERS = ("gemma4", "granite-embed-multi-311m", "sarvam-moe", "domyn-small", "mmbert", "soprano", "whitespace")
_NORMAL, _CONTROL, _BYTE = 1, 3, 6


def telling_vocabulary(name):
    """For the pre-tokenizer of this name."""
    return _vocabulary(name in OVER_CHARACTERS, _SPELLINGS.get(name, _marked))


def _marked(text):
    return text.replace(" ", "\u2581")


_SPELLINGS = {
    "mmbert": lambda text: _marked(" " + text.replace("\n", "\n ") + text),
    "soprano": lambda text: text.lower().replace(" ", "\t") + " ",
    "whitespace": lambda text: text.replace(" ", "\t") + "<",
}


@functools.cache
def _vocabulary(over_characters, spelled):
    """The tokens, their types and the merges. No merge makes "zq", and over characters the emoji has no token."""
    if over_characters:
        texts = [part for text in TEXTS.values() for part in spelled(text).split("🙂")]
    else:
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
        texts = [as_bytes(text)[0][0] for text in TEXTS.values()]
    stretches = {text[start:stop] for text in texts for stop in range(len(text) + 1) for start in range(stop)}
    pieces = sorted(stretches, key=lambda piece: (len(piece), piece))
    joined = [piece for piece in pieces if piece != "zq" and " " not in piece]
    merges = [f"{piece[:cut]} {piece[cut:]}" for piece in joined for cut in range(1, len(piece))]
    spare = [f"<0x{byte:02X}>" for byte in range(256)] if over_characters and " " not in pieces else []
    return ["<s>", *pieces, *spare], [_CONTROL] + [_NORMAL] * len(pieces) + [_BYTE] * len(spare), merges


def piece_lengths(ids, name):
    """Such as "B,2,1", where B is BOS."""
    tokens = telling_vocabulary(name)[0]
    return ",".join(str(len(tokens[token_id])) if token_id else "B" for token_id in ids)
