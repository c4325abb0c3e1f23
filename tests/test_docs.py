"""The manual's generated pages follow from the code, and its links lead somewhere."""

import re
import runpy
from types import SimpleNamespace

import pytest
from markdown.extensions.toc import slugify

from tests.support.helpers import ROOT

script = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/reference.py")))
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (target.exists() and anchor):
        return target.exists()
    return anchor in {slugify(title, "-") for title in re.findall(r"^#+ (.+)", prose(target), flags=re.MULTILINE)}


@pytest.mark.parametrize("page", script.PAGES, ids=lambda page: page.name)
def test_a_generated_page_is_what_the_code_gives(page):
    assert script.rebuilt(page) == page.read_text(encoding="utf-8"), "Run scripts/reference.py"


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))]
    assert len(links) > 100
    assert [(page.name, link) for page, link in links if not leads_somewhere(page, link)] == []
