"""Jinja's sandbox, in which every operation goes through the budget of the rendering under way."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from jinja2 import Template, pass_context
from jinja2.ext import Extension
from jinja2.filters import make_attrgetter
from jinja2.runtime import Context, markup_join, str_join
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedEscapeFormatter, SandboxedFormatter
from jinja2.utils import Namespace

from nspeed.runtime.chat import costs, rewriting
from nspeed.runtime.chat.budget import ITEM, Budget, OverBudgetError

_MOST_ARGUMENTS = 1024
# These hold an attribute of every item at once, which the items' own size need not show.
_GATHERING_FILTERS = ("groupby", "join", "sort", "sum")

_budget: ContextVar[Budget] = ContextVar("budget")


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)
    intercepted_unops = frozenset(ImmutableSandboxedEnvironment.default_unop_table)
    code_generator_class = rewriting.BoundedGenerator

    def __init__(self, extensions: Iterable[type[Extension]], filters: Mapping[str, Any], **options: Any) -> None:
        # The optimizer would run parts of the template while it compiles.
        super().__init__(extensions=[*extensions, rewriting.TokenLimit], optimized=False, **options)
        self.filters = {name: _bounded_filter(name, one) for name, one in {**self.filters, **filters}.items()}
        self.filters |= {rewriting.MADE: _made, rewriting.WRITTEN: _written, rewriting.JOINED: _joined}
        self.tests = {name: _bounded_test(name, one) for name, one in self.tests.items()}  # type: ignore[arg-type]
        self.globals["namespace"] = _Namespace
        del self.globals["lipsum"]

    def compiled(self, source: str) -> Template:
        return self.from_string(rewriting.reporting(self.parse(source)).set_environment(self))  # type: ignore[arg-type]

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Jinja joins the output with this, and that of each macro and block."""
        budget, kept, size = _budget.get(), [], 0
        for piece in pieces:
            size += len(piece)
            budget.allow(size)
            kept.append(piece)
        return budget.made("".join(kept))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator in costs.OPERATORS:
            budget.allow(costs.OPERATORS[operator](budget, left, right))
        return budget.made(self.binop_table[operator](left, right))

    def call(self, context: Context, function: Any, /, *given: Any, **named: Any) -> Any:
        budget, owner = _budget.get(), getattr(function, "__self__", None)
        if len(given) + len(named) > _MOST_ARGUMENTS:
            raise OverBudgetError(f"made a call with more than {_MOST_ARGUMENTS:,} arguments")
        # Jinja adds the variables of the loop or the block around the call.
        own = {name: value for name, value in named.items() if name not in ("_loop_vars", "_block_vars")}
        if isinstance(owner, str | bytes | int) and (cost := costs.METHODS.get(function.__name__)):
            given = tuple(_unrolled(one) for one in given)
            budget.allow(cost(budget, owner, *given, **own))
        return budget.made(super().call(context, function, *given, **named), (*given, *own.values()))

    def getitem(self, obj: Any, argument: Any) -> Any:
        _budget.get().tick()
        return super().getitem(obj, argument)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if super().wrap_str_format(value) is None:
            return None
        form = value.__self__
        formatter = _EscapeFormatter(self, escape=form.escape) if hasattr(form, "__html__") else _Formatter(self)
        if value.__name__ == "format_map":
            return lambda named: type(form)(formatter.vformat(form, (), named))
        return lambda *given, **named: type(form)(formatter.vformat(form, given, named))


def render(template: Template, variables: Mapping[str, Any], budget: Budget) -> str:
    token = _budget.set(budget)
    try:
        return template.render(variables)
    finally:
        _budget.reset(token)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        """It can change after it was measured, so it must not print what it holds."""
        return "<Namespace>"


class _Formatter(SandboxedFormatter):
    _size = 0

    def vformat(self, *given: Any) -> str:
        self._size = 0
        return super().vformat(*given)

    def format_field(self, value: Any, format_spec: str) -> Any:
        budget = _budget.get()
        self._size += costs.widest_field(format_spec) + budget.size(value) + ITEM
        budget.allow(self._size)
        return super().format_field(value, format_spec)


class _EscapeFormatter(_Formatter, SandboxedEscapeFormatter):
    pass


# Jinja evaluates a filter of constants while it compiles, unless the filter takes the context. So all of these do.
@pass_context
def _made(context: Context, value: Any) -> Any:
    return _budget.get().made(value)


@pass_context
def _written(context: Context, value: Any) -> str:
    return _budget.get().made(value if isinstance(value, str) else str(value))


@pass_context
def _joined(context: Context, parts: tuple[Any, ...]) -> str:
    budget = _budget.get()
    budget.allow(sum(map(budget.size, parts)))
    return budget.made((markup_join if context.eval_ctx.autoescape else str_join)(parts))


def _bounded_test(name: str, test: Callable[..., Any]) -> Callable[..., Any]:
    @pass_context
    def bounded(context: Context, /, *given: Any, **named: Any) -> Any:
        budget = _budget.get()
        budget.tick()
        if name in costs.TESTS:
            budget.allow(costs.TESTS[name](budget, *given, **named))
        return context.call(test, *given, **named)

    return bounded


def _bounded_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @pass_context
    def bounded(context: Context, value: Any, /, *given: Any, **named: Any) -> Any:
        budget = _budget.get()
        if name in _GATHERING_FILTERS:
            value = _unrolled(value)
        if name in costs.FILTERS:
            budget.allow(costs.FILTERS[name](budget, value, *given, **named))
        if name in _GATHERING_FILTERS:
            _allow_gathering(context, value, _signature(function).bind(None, value, *given, **named).arguments)
        # Adding lists up takes quadratic time, so the clock is read between them.
        result = context.call(function, _stepped(value) if name == "sum" else value, *given, **named)
        return budget.made(
            _stepped(result) if inspect.isgenerator(result) else result, (value, *given, *named.values())
        )

    return bounded


_signature = functools.cache(inspect.signature)


def _allow_gathering(context: Context, items: Any, arguments: Mapping[str, Any]) -> None:
    budget, attribute, size = _budget.get(), arguments.get("attribute"), 0
    each = ITEM + sum(budget.size(arguments.get(name, "")) for name in ("d", "default"))
    for path in attribute.split(",") if isinstance(attribute, str) else [attribute]:
        for found in map(make_attrgetter(context.environment, path), items):
            size += each + budget.size(found)
            budget.allow(size)


def _stepped(items: Iterable[Any]) -> Iterator[Any]:
    return (_budget.get().made(item) for item in items)


def _unrolled(value: Any) -> Any:
    """The items of an iterator as a list, which can be measured."""
    return _budget.get().made(list(value)) if isinstance(value, Iterator) else value
