"""Whatever a model writes stays the text of one cue."""

import html
import re

import pytest

from nspeed import Segment

TEXTS = ["a\n\n2\n00:00:09,000 --> 00:00:10,000\nb", "<b>x</b> &amp; {\\an8} \\N", "Tom & Jerry\r\n\u2028--->"]


@pytest.mark.parametrize("text", TEXTS)
def test_markup_and_line_breaks_stay_text(text):
    segment, flat = Segment(3725.5, 3725.5, text, []), " ".join(text.split())
    number, times, shown = segment.srt(7).removesuffix("\n\n").splitlines()
    assert (number, times) == ("7", "01:02:05,500 --> 01:02:05,501")
    assert shown.replace("\u2060", "") == flat
    assert not re.search(r"-->|<[/\w]|\{\\|\\N|&\w+;", shown)
    times, shown = segment.vtt().removesuffix("\n\n").splitlines()
    assert times == "01:02:05.500 --> 01:02:05.501"
    assert html.unescape(shown) == flat
    assert not set("<>") & set(shown)
