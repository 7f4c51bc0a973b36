import re
from importlib.resources import files

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nspeed.serve.page.markdown import markdown_tree

SHOWN = re.search(r'TAGS = new Set\("(.*?)"', files("nspeed.serve.page").joinpath("chat.js").read_text("utf-8"))[1]
PIECES = [*"[]()<>!*_`#|-:\n\n\t a", "](javascript:a)", "](https://a.test)", "<img src=a>", "```", "1. ", "|:-:|", "~~"]


def elements(nodes):
    for node in nodes:
        if not isinstance(node, str):
            yield node[:2]
            yield from elements(node[2])


@given(st.lists(st.sampled_from(PIECES), max_size=60).map("".join))
def test_any_text_gives_only_elements_that_the_page_shows(text):
    for tag, attributes in elements(markdown_tree(text)):
        assert tag in SHOWN.split()
        assert attributes.keys() <= {"href", "start", "align", "language"}
        assert attributes.get("href", "https://").startswith("https://")


@pytest.mark.parametrize(
    "target", ["javascript:a", "JaVa&#115;cript:a", "data:image/png;base64,AA", "file:///a", "//a.test", "/metrics"]
)
def test_only_web_and_mail_addresses_become_links(target):
    text = f"[a]({target}) ![a]({target}) <{target}> [b]\n\n[b]: {target}"
    assert {tag for tag, _ in elements(markdown_tree(text))} == {"p"}


def test_deep_nesting_and_long_texts(served):
    assert served.http.post("/page/markdown", content="*a **" * 1500 + "b" + "** a*" * 1500).status_code == 200
    assert served.http.post("/page/markdown", content="a" * 200_001).status_code == 413


def test_the_tree_is_not_far_larger_than_the_text():
    text = f"[a]: https://a.test/{'b' * 1000}\n\n" + "[a] " * 1000
    assert len(repr(markdown_tree(text))) < 2 * len(text)
