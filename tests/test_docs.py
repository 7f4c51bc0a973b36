"""The manual against the code: its flags, names and links."""

import re
from pathlib import Path
from urllib.parse import unquote

import click
import pytest

import nspeed
from nspeed.cli.main import COMMANDS, main
from nspeed.convert import model_types
from nspeed.runtime.options import CHAT_OPTIONS, SPEECH_OPTIONS

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
PAGES = {path: path.read_text(encoding="utf-8") for path in sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])}
MIGRATING = DOCS / "migrating.md"

FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SPAN = re.compile(r"`([^`]+)`")
QUOTED = re.compile(r"\"[^\"]*\"|'[^']*'")
FLAG = re.compile(r"(?<![\w-])(--[a-z][\w-]*|-[a-z]\b)")
# A command's words end where a shell's would. A bar with no space before it only separates a flag's values.
CALL = re.compile(rf"(?<![\w./-])(?:ns-|nspeed )({'|'.join(COMMANDS)})\b((?:[^\n;&#>|]|(?<=\S)\|)*)")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)


def flags_in(text):
    return {flag[:2] + flag[2:].replace("-", "_") for flag in FLAG.findall(text)}


SCRIPTS = [path for folder in ("benchmarks", "examples") for path in (ROOT / folder).rglob("*.py")]
SCRIPT_FLAGS = flags_in(" ".join(path.read_text(encoding="utf-8") for path in SCRIPTS))
PIP_FLAGS = {"--no_deps"}


def flags_of(name):
    """A set for each flag, which for a switch also holds its opposite."""
    command = main.get_command(click.Context(main), name)
    # A command keeps the help flags of the first context that asks for them, so this must be a real one.
    params = command.get_params(command.make_context(name, [], resilient_parsing=True))
    return [flags_in(" ".join([flag, *param.secondary_opts])) for param in params for flag in param.opts]


@pytest.fixture(scope="module")
def flags():
    """Each command's flags."""
    return {name: set().union(*flags_of(name)) for name in COMMANDS}


def prose(page):
    return FENCE.sub("", PAGES[page])


def code(page):
    """The page's shell lines and inline code."""
    blocks = [text.replace("\\\n", " ") for language, text in FENCE.findall(PAGES[page]) if language in ("sh", "")]
    return blocks + [span.replace("\n", " ") for span in SPAN.findall(prose(page))]


def links(text):
    targets = re.findall(r"\]\(([^)\s]+)\)", SPAN.sub("code", FENCE.sub("", text)))
    return [unquote(target).partition("#")[::2] for target in targets if not re.match(r"\w+:", target)]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_commands_are_shown_with_flags_that_they_have(page, flags):
    calls = [call for text in code(page) for call in CALL.findall(QUOTED.sub("text", text))]
    assert [(name, flag) for name, words in calls for flag in flags_in(words) - flags[name]] == []


@pytest.mark.parametrize("page", [page for page in PAGES if page != MIGRATING], ids=lambda path: path.name)
def test_a_flag_that_stands_alone_belongs_to_a_command_or_a_script(page, flags):
    known = set().union(*flags.values(), SCRIPT_FLAGS, PIP_FLAGS)
    named = flags_in(" ".join(text for text in code(page) if text.startswith("--")))
    assert {flag for flag in named - known if flag.startswith("--")} == set()


def test_other_tools_flags_are_accepted_where_the_manual_says_so(flags):
    rows = re.findall(r"^\| (.+?) \| The same in `ns-(\w+)`", PAGES[MIGRATING], re.MULTILINE)
    assert len(rows) > 10
    assert [(name, flag) for theirs, name in rows for flag in flags_in(theirs) - flags[name]] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("python.md", lambda: nspeed.__all__),
        ("generation.md", lambda: nspeed.GenerationOptions.__annotations__.keys() - {*SPEECH_OPTIONS, *CHAT_OPTIONS}),
        ("chat.md", lambda: CHAT_OPTIONS),
        ("media.md", lambda: SPEECH_OPTIONS),
        ("models.md", model_types),
    ],
    ids=["public names", "generation options", "chat options", "speech options", "model types"],
)
def test_every_name_is_on_its_page(page, names):
    text = PAGES[DOCS / page]
    shown = " ".join([*(block for _, block in FENCE.findall(text)), *SPAN.findall(prose(DOCS / page))])
    assert set(names()) - set(re.findall(r"[\w-]+", shown)) == set()


@each_page
def test_links_and_anchors_resolve(page):
    broken = []
    for path, anchor in links(PAGES[page]):
        target = (page.parent / path).resolve() if path else page
        if not target.exists() or (anchor and target in PAGES and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_every_page_is_linked_from_another():
    linked = {(page.parent / path).resolve() for page in PAGES for path, _ in links(PAGES[page]) if path}
    assert set(DOCS.rglob("*.md")) - linked == set()


@each_page
def test_the_source_files_that_a_page_names_exist(page):
    known = [path.as_posix() for path in ROOT.glob("[nbte]*/**/*.py")]
    named = {span for span in SPAN.findall(prose(page)) if re.fullmatch(r"[\w/]+/\w+\.py", span)}
    assert {name for name in named if not any(path.endswith(f"/{name}") for path in known)} == set()


def test_the_written_pages_stay_short():
    written = {*DOCS.rglob("*.md"), ROOT / "README.md"} - {DOCS / "file-format.md", DOCS / "reference" / "flags.md"}
    assert sum(len(PAGES[page].split()) for page in written) <= 17_000
