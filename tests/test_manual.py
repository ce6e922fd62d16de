"""The manual's references: its links, the files that it names, and the flags that it must cover."""

import re
from pathlib import Path

import pytest
from typer.main import get_command

from deployments.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
    named = re.findall(r"`((?:engine|cluster|deployments|tests|benchmarks)/[\w/.]*)`", text)
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_every_flag_is_in_the_manual():
    text = "".join(page.read_text() for page in PAGES)
    commands = get_command(app).commands.values()
    flags = {
        flag for command in commands for each in command.params for flag in each.opts if flag[:2] == "--"
    }
    assert len(flags) > 40 and {flag for flag in flags if not re.search(rf"{flag}(?![\w-])", text)} == set()
