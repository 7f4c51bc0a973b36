"""Compiles a template so that it reports what Jinja's sandbox has no hook for: loops, literals, slices and output."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream
from jinja2.visitor import NodeTransformer

from nspeed.runtime.chat.budget import OverBudgetError

# The filters that it reports to.
MADE, WRITTEN, JOINED = "nspeed_made", "nspeed_written", "nspeed_joined"

MOST_CHARACTERS = 1 << 20
MOST_TOKENS = 1 << 16  # A speech model's has 37,000. Counting twice as many would take more than a second.
_MOST_CODE = 1 << 23


def reporting(template: nodes.Template) -> nodes.Node:
    rewritten: nodes.Node = _Reporter().visit(template)
    return rewritten


def _through(name: str, node: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Reporter(NodeTransformer):
    def visit(self, node: nodes.Node, *given: Any, **named: Any) -> Any:
        node = self.generic_visit(node)
        match node:
            case nodes.Output():
                node.nodes = [_through(WRITTEN, child) for child in node.nodes]
            case nodes.Concat():
                return _through(JOINED, nodes.Tuple(node.nodes, "load", lineno=node.lineno))
            case nodes.List() | nodes.Dict() | nodes.Compare() | nodes.Tuple(ctx="load"):
                return _through(MADE, node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _through(MADE, node)
            case nodes.Name(name="varargs" | "kwargs", ctx="load"):  # A macro's call makes these.
                return _through(MADE, node)
            case nodes.Operand():  # Each link of a chain of comparisons can take long.
                node.expr = _through(MADE, node.expr)
            case nodes.For() | nodes.Macro() | nodes.CallBlock() | nodes.Block():
                node.body.insert(0, nodes.ExprStmt(_through(MADE, nodes.Const(None)), lineno=node.lineno))
                if isinstance(node, nodes.For) and node.test:
                    node.test = _through(MADE, node.test)  # type: ignore[arg-type]
        return node


class TokenLimit(Extension):
    """Compiling takes time and memory by the token."""

    def preprocess(self, source: str, name: str | None, filename: str | None = None) -> str:
        if len(source) > MOST_CHARACTERS:
            raise OverBudgetError(f"has more than {MOST_CHARACTERS:,} characters")
        return source

    def filter_stream(self, stream: TokenStream) -> Iterable[Token]:
        tokens = list(islice(stream, MOST_TOKENS + 1))
        if len(tokens) > MOST_TOKENS:
            raise OverBudgetError(f"has more than {MOST_TOKENS:,} names, values and signs")
        return tokens


class BoundedGenerator(CodeGenerator):
    """Some tags become code that lists every variable, so the code can outgrow the template."""

    _written = 0

    def write(self, x: str) -> None:
        self._written += len(x)
        if self._written > _MOST_CODE:
            raise OverBudgetError(f"compiles to more than {_MOST_CODE:,} characters")
        super().write(x)
