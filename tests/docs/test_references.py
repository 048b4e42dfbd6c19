"""The README and the manual point only at pages, headings and files that exist."""

import re
from functools import cache
from pathlib import Path

import pytest

from shoal.service.limits import Limits
from shoal.service.settings import Settings

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
FOLDERS = "api|benchmarks|client|docs|examples|helm|schedulers|scripts|service|shoal|tests|trainers"
# These look like paths in the repository, but are a folder in a node's cache, a label or a Kubernetes name.
NOT_PATHS = {"shoal/datasets", "shoal/environments", "shoal/pool", "shoal/site", "service/shoal"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@cache
def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link on the page, as the file that it points at and an anchor, which may be empty."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@each_page
def test_every_link_leads_to_a_file_and_a_heading_that_exist(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


@each_page
def test_every_path_in_the_repository_that_a_page_names_exists(page):
    named = set(re.findall(rf"(?<=[`\s\[])(?:{FOLDERS})/[\w./-]*(?<!\.)", page.read_text()))
    assert sorted(path for path in named - NOT_PATHS if not (ROOT / path).exists()) == []


def test_the_readme_or_the_index_of_benchmarks_lists_every_page():
    listed = {file for index in (README, ROOT / "docs/benchmarks/README.md") for file, _ in links(index)}
    assert set(PAGES) - listed == {README}


def test_the_table_of_settings_has_each_that_is_not_a_limit():
    table = (ROOT / "docs/reference/settings.md").read_text()
    names = Settings.model_fields.keys() - Limits.model_fields.keys()
    assert sorted(name for name in names if f"\n| `SHOAL_{name.upper()}` |" not in table) == []
