import pkgutil
import re
import tomllib
from pathlib import Path

import kvtui

ROOT = Path(__file__).parents[1]


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_the_architecture_page_lists_the_packages_in_their_order_with_their_folders():
    table = read("docs/architecture.md").split("## Packages")[1].split("##")[0]
    rows = dict(re.findall(r"^\| `(\w+)` \|.*\|(.*)\|$", table, re.MULTILINE))
    layers = tomllib.loads(read("pyproject.toml"))["tool"]["importlinter"]["contracts"][0]["layers"]
    assert ["__main__", *rows] == layers
    for name, folders in rows.items():
        found = {each.name for each in pkgutil.iter_modules([f"{kvtui.__path__[0]}/{name}"]) if each.ispkg}
        assert set(re.findall(r"`(\w+)`", folders)) == found


def test_the_readme_links_to_every_page_and_no_other():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", read("README.md")))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The ids that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_in_the_manual_leads_to_a_file_and_a_heading_that_exist():
    broken = []
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
