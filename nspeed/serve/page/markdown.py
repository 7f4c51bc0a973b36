"""A model's Markdown as a tree of plain data. The page makes elements of it, and never parses HTML."""

from collections.abc import Sequence
from typing import TypeAlias

from markdown_it import MarkdownIt
from markdown_it.token import Token

# Text, or an element's tag, attributes and children.
Node: TypeAlias = "str | tuple[str, dict[str, str], list[Node]]"

_SCHEMES = ("http://", "https://", "mailto:")


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(_SCHEMES)


# Showing an image would send its address, which the model chose, to another host. It becomes a link.
# A reference stays text, since each use of one would repeat an address of any length.
_PARSER = _Parser("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable(["image", "reference"])
_MOST_DEPTH = 50  # The parser limits the nesting of blocks, but not that of emphasis.


def markdown_tree(text: str) -> list[Node]:
    return _nodes(_PARSER.parse(text))


def _nodes(tokens: Sequence[Token]) -> list[Node]:
    open_lists: list[list[Node]] = [[]]
    for token in tokens:
        children = open_lists[-1]
        if token.hidden:  # The paragraphs of a tight list.
            continue
        if token.nesting == 1 and len(open_lists) > _MOST_DEPTH:
            open_lists.append(children)
        elif token.nesting == 1:
            open_lists.append([])
            children.append((token.tag, _attributes(token), open_lists[-1]))
        elif token.nesting == -1:
            open_lists.pop()
        elif token.type == "inline":
            children += _nodes(token.children or [])
        elif token.type in ("fence", "code_block"):
            children.append(("pre", {"language": token.info.strip()[:30]}, [("code", {}, [token.content])]))
        elif token.type == "code_inline":
            children.append(("code", {}, [token.content]))
        elif token.tag in ("br", "hr"):
            children.append((token.tag, {}, []))
        elif token.content:
            children.append(token.content)
    return open_lists[0]


def _attributes(token: Token) -> dict[str, str]:
    attributes: dict[str, str] = {name: str(token.attrs[name]) for name in ("href", "start") if name in token.attrs}
    if "style" in token.attrs:
        attributes["align"] = str(token.attrs["style"]).removeprefix("text-align:")
    return attributes
