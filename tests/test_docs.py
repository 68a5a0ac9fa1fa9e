"""The manual's links, anchors and paths lead somewhere."""

import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import pytest

from tests.support.paths import ROOT

FOLDERS = ("backchat", "benchmarks", "deploy", "docs", "examples", "scripts", "tests", ".ci")
PAGES = sorted([*ROOT.glob("*.md"), *(page for name in FOLDERS for page in (ROOT / name).rglob("*.md"))])

FENCED = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"`([^`]+)`")
LINK = re.compile(r"\]\(([^)\s]+)\)")
HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def prose(page: Path) -> str:
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from the headings."""
    headings = HEADING.findall(LINK.sub("", prose(page)))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page: Path) -> Iterator[tuple[Path, str]]:
    """The file and the anchor of each relative link."""
    for link in LINK.findall(CODE.sub("", prose(page))):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = unquote(link).partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def broken_links(page: Path) -> list[tuple[Path, str]]:
    return [
        (target, anchor)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


def missing_paths(page: Path) -> list[str]:
    """A path counts as the repository's if it begins with one of its folders, or one of the package's."""
    homes = dict.fromkeys(FOLDERS, ROOT)
    homes |= {path.parent.name: ROOT / "backchat" for path in ROOT.glob("backchat/*/__init__.py")}
    words = (word for span in CODE.findall(prose(page)) for word in span.split())
    paths = (match for word in words if (match := re.match(r"([\w.]+)/[\w./*-]*", word)))
    return [path[0] for path in paths if path[1] in homes and not any(homes[path[1]].glob(path[0]))]


@each_page
def test_every_link_and_anchor_resolves(page):
    assert broken_links(page) == []


@each_page
def test_every_path_in_backticks_exists(page):
    assert missing_paths(page) == []


@pytest.mark.parametrize("index", ["README.md", "docs/README.md"])
def test_every_page_of_the_manual_is_listed(index):
    listed = {target for target, _ in links(ROOT / index)} | {ROOT / index}
    assert set(ROOT.glob("docs/*.md")) - listed == set()


def test_the_checks_find_what_is_broken(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `/v1/npc` route\n"
        "[here](#the-v1npc-route) [no anchor](page.md#gone) [no file](gone.md) [web](https://example.org)\n"
        "`tests/conftest.py` `pytest tests/gone.py` `agent/gone.py` `owner/name`\n"
        "```\n# Gone\n[in code](code.md)\n```\n"
    )
    assert [(path.name, anchor) for path, anchor in broken_links(page)] == [
        ("page.md", "gone"),
        ("gone.md", ""),
    ]
    assert missing_paths(page) == ["tests/gone.py", "agent/gone.py"]
