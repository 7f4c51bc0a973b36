"""The package's own calibration text. A language model wrote all of it, so its names and facts are no reference.

A .txt file holds documents of one kind, with a line `%%%` between them. held_out.json is never calibrated on.
"""

import json
from importlib import resources
from typing import Any, TypeAlias

Chat: TypeAlias = dict[str, Any]  # "messages", and perhaps "tools", as transformers takes them.
Document: TypeAlias = str | Chat

CHATS = "chats"
REPLIES = "replies"  # In an assistant's usual phrases. Only the n-gram table is learned from these.


def documents(kind: str) -> list[Document]:
    if kind == CHATS:
        return list(json.loads(_read("chats.json")))
    return [text.strip("\n") for text in _read(f"{kind}.txt").split("\n%%%\n")]


def held_out_documents() -> list[Document]:
    return list(json.loads(_read("held_out.json")))


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")
