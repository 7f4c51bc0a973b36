"""A chat template is a program from the model file. Whatever it does ends soon, and in little memory."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nspeed.errors import Error, InputError, ModelFileError
from nspeed.runtime.chat import worker
from nspeed.runtime.chat.template import render_chat

CHAT = [{"role": "user", "content": "Hi <b>\nfox"}, {"role": "assistant", "content": "Würde"}]
BIG = "{% set big = 'x' * 10**6 %}{% set ns = namespace(a=big) %}"


def rendered(template, chat=CHAT):
    return render_chat(template, chat, {}, True)


def repeated(first, step, last="", times=100_000):
    loop = f"{{% for i in range({times}) %}}{{% set ns.a = {step} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(a={first}) %}}{loop}{last}"


DOUBLING_ARGUMENTS = (
    "{% macro m() %}{% set ns.a = varargs %}{% endmacro %}{% for i in range(99) %}{{ m(ns.a, ns.a) }}{% endfor %}"
)
GROWING = [
    *("'x' * 10**9", "10**9 * [1]", "[big] * 1000", "(1).to_bytes(10**9, 'big')"),
    *("'x' | center(10**9)", "'x'.ljust(10**9)", "'x'['zfill'](10**9)", "('x' | attr('center'))(10**9)"),
    *("'x'.encode().rjust(10**9)", "'\t'.expandtabs(10**9)", "big.translate({120: 'y' * 999})"),
    *("('a\n' * 999) | indent(big)", "'a\nb' | indent(width=10**9)", "[1] | batch(10**9, 0) | list"),
    *("big | replace('x', 'y' * 999)", "big.replace('', 'y' * 999)", "['x'] | map('center', 10**9) | list"),
    *("range(999) | join(big)", "big.join(range(999) | map('string'))", "([ns] * 999) | join(attribute='a')"),
    *("([ns] * 999) | sort(attribute='a')", "range(999) | groupby('no', big)", "[[1]] | tojson(indent=10**9)"),
    *("'%999999999d' % 1", "'%*d' % (10**9, 1)", "('%(a)s' * 999) % {'a': big}", "'%.999999999f' | format(1)"),
    *("'%999999999d' is odd", "'{:999999999}'.format(1)", "'{:{}}'.format(1, 10**9)", "('{0.a}' * 999).format(ns)"),
    *("('{a:>999999999}' | safe).format_map({'a': 1})", "([1] * 999) | tojson(separators=(big, ''))"),
    *(" ~ ".join(["big"] * 99), "big | list", "strftime_now('%999Y' * 9999)", "cycler(*(big * 9))"),
]
GROWING_BLOCKS = [
    "{% for i in range(999) %}{{ big }}{% endfor %}",
    "{% set all %}{% for i in range(999) %}{{ big }}{% endfor %}{% endset %}",
    "{% filter upper %}{% for i in range(999) %}" + "x" * 10**4 + "{% endfor %}{% endfilter %}",
    "{% macro m() %}{% for i in range(999) %}{{ big + i | string }}{% endfor %}{% endmacro %}{{ m() }}",
    DOUBLING_ARGUMENTS + "{{ ns.a }}",
    "{% autoescape 'x' * 10**9 %}{{ 1 }}{% endautoescape %}",
    *(repeated("'x'", step) for step in ("ns.a + ns.a", "ns.a ~ ns.a")),
    *(repeated("big", step, "{{ ns.a }}", 50) for step in ("[ns.a, ns.a]", "{1: ns.a, 2: ns.a}")),
    repeated("big", "namespace(a=ns.a, b=ns.a)", "{{ ns }}", 50),
    repeated("'\\\\'", "ns.a | tojson"),
    *(repeated(1, f"namespace(before=ns.a, text={text})") for text in ("big[i:]", "big | upper")),
]


@pytest.mark.parametrize(
    "template", [*(f"{{{{ {one} }}}}" for one in GROWING), *GROWING_BLOCKS], ids=lambda text: text[:70]
)
def test_a_template_cannot_take_much_memory(template, monkeypatch):
    monkeypatch.setattr(worker, "SECONDS", 60)  # It is not the clock that must stop it.
    monkeypatch.setattr(worker, "MEMORY", 32 * 10**6)
    tracemalloc.start()
    try:
        with pytest.raises(ModelFileError, match=r"chat template (made|took) .* stopped"):
            rendered(BIG + template)
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "template",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
        "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(50) }}",
        "{% for a in range(50) recursive %}{% if loop.depth < 50 %}{{ loop(range(50)) }}{% endif %}{% endfor %}",
        "{{ range(99999) | select('in', [-1] * 99999) | list }}",
        "{{ ([[1]] * 99999) | sum(start=[]) }}",
        "{{ (['x'] * 99999) | rejectattr('0.' * 9999 + '0') | list }}",
        # Each of these spends its time inside one call into C.
        *("{{ 9 ** (9**9) }}", "{{ 1 | round(10**9, 'ceil') }}", repeated(3, "ns.a * ns.a")),
        *("{{ big.strip('y' * 10**6 + 'x') }}", "{{ big.rfind('xy' + 'x' * 10**5) }}", "{{ big | wordwrap(1) }}"),
    ],
)
def test_a_template_cannot_run_for_long_in_any_thread(template, monkeypatch):
    monkeypatch.setattr(worker, "SECONDS", 0.05)
    with ThreadPoolExecutor(1) as pool, pytest.raises(ModelFileError, match="ran for more than"):
        pool.submit(rendered, BIG + template).result()


def test_recursion_without_end_is_an_error():
    with pytest.raises(InputError, match="recursion"):
        rendered("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}")


@pytest.mark.parametrize(
    "template",
    [
        repeated(1, "(ns.a,)", "{{ {ns.a: 1} }}"),
        repeated("[1]", "ns.a | select", "{{ ns.a | list }}"),
        "{% filter length %}{% for i in range(999) %}" + "x" * 10**4 + "{% endfor %}{% endfilter %}",
    ],
    ids=["deep tuples", "deep generators", "no text"],
)
def test_a_template_that_may_crash_python_is_an_error(template):
    with pytest.raises(Error, match="chat template"):
        rendered(template)
    assert rendered("{{ 1 + 1 }}") == "2"


@pytest.mark.parametrize(
    ("template", "length"),
    [
        ("{{ ('\n' * 999) | indent(big) }}", 999),
        ("{{ big.encode('punycode') }}", 10**6 + 4),
        ("{{ cycler(*range(9999)).current }}", 1),
        (DOUBLING_ARGUMENTS, 0),
    ],
)
def test_a_template_that_only_looks_costly_is_rendered(template, length):
    assert len(rendered(BIG + template)) == length


def test_a_template_has_a_limited_size_and_a_limited_time_to_compile(monkeypatch):
    with pytest.raises(ModelFileError, match="more than 1,048,576 characters"):
        rendered("x" * (2**20 + 1))
    monkeypatch.setattr(worker, "SECONDS", 0.05)
    monkeypatch.setattr(worker, "SECONDS_PER_TEMPLATE_CHARACTER", 0)
    with pytest.raises(ModelFileError, match="ran for more than"):
        rendered("{{ a }}" * 100_000)


def test_the_limits_grow_with_the_chat():
    chat = [{"role": "user", "content": f"{number} " * 4000} for number in range(200)]
    # It makes 200 times as much text as it keeps.
    template = "{% set ns = namespace(a='') %}{% for m in messages %}{% set ns.a = ns.a + m.content %}{% endfor %}"
    assert rendered(template + "{{ ns.a }}", chat) == "".join(message["content"] for message in chat)
    with pytest.raises(InputError, match="Shorten the chat"):
        rendered(template + "{{ ns.a * 100 }}", chat)


def test_a_template_may_look_through_all_messages_for_each(monkeypatch):
    """Only the time for pairs of messages is left."""
    for name in ("SECONDS_PER_CHARACTER", "SECONDS_PER_TEMPLATE_CHARACTER"):
        monkeypatch.setattr(worker, name, 0)
    monkeypatch.setattr(worker, "SECONDS", 0.01)
    template = "{% for a in messages %}{% for b in messages if b.role == a.role %}.{% endfor %}{% endfor %}"
    assert rendered(template, CHAT * 50) == "." * (100 * 50)
    monkeypatch.setattr(worker, "MOST_SECONDS_FOR_PAIRS", 0)
    with pytest.raises(InputError, match="Shorten the chat"):
        rendered(template, CHAT * 300)


@pytest.mark.parametrize(
    "template",
    [
        "{{ '%s:%03d' % ('a', 7) }} {{ '%(a)s' | format(a=1) }} {{ '{0.role:>6} {x!r}'.format(messages[0], x='y') }}",
        "{{ '{a}'.format_map({'a': 1}) }} {{ ('<{}>' | safe).format('&') }} {{ '<' + ('>' | safe) }} {{ 1 ~ no }}",
        "{% autoescape true %}<i>{{ messages[0].content ~ ('<' | safe) }}{% endautoescape %}",
        "{{ messages | map(attribute='role') | join(', ') }} {{ messages | join('-', 'role') }} {{ '+'.join('abc') }}",
        "{{ messages | sort(attribute='role,content') | first }} {{ messages | groupby('role') | list }}",
        "{{ [[1], [2]] | sum(start=[]) }} {{ 'ab' | list }} {{ range(5) | batch(2, 0) | list }} {{ 2.567 | round(2) }}",
        "{{ messages[0].content | indent(2, true) | replace('fox', 7) | center(30) }} {{ 'a b c' | wordwrap(3) }}",
        "{{ 1 < 2 < 3 }} {{ -2 ** 3 // 2 }} {{ 3 is odd }} {{ 'abc'[::-1] }} {{ 'yes' if [] | select else 'no' }}",
        "{% set a, b = 1, 2 %}{% for k, v in {'a': a, 'b': b}.items() if v > 1 %}{{ k }}{{ loop.last }}{% endfor %}",
        "{% macro m(a=[1]) %}{{ a }}{{ varargs }}{{ kwargs }}{{ caller() }}{% endmacro %}"
        "{% call m(1, 2, x=3) %}!{% endcall %}{% set t | upper %}a{% endset %}{{ t }}",
    ],
)
def test_within_the_limits_a_template_gives_what_jinja_gives(template):
    assert rendered(template) == ImmutableSandboxedEnvironment().from_string(template).render(messages=CHAT)
