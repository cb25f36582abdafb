"""What the docs list, quote and link to is there."""

import ast
import re

import hpcdispatch as hd
from hpcdispatch.options import declared
from hpcdispatch.settings import RunSettings, TaskOptions

from helpers import TESTS

ROOT = TESTS.parent


def test_the_reference_has_every_name_and_option():
    reference = (ROOT / "docs/reference/api.md").read_text()
    kinds = hd.SLURM, hd.PBS, hd.Local, hd.SSH, RunSettings, TaskOptions
    names = {*hd.__all__, *(name for kind in kinds for name in declared(kind))}
    assert {name for name in names if not re.search(rf"`{name}[`(]", reference)} == set()


def test_troubleshooting_quotes_messages_that_exist():
    sources = (ast.parse(file.read_text()) for file in (ROOT / "hpcdispatch").rglob("*.py"))
    constants = (node for tree in sources for node in ast.walk(tree))
    said = "\n".join(str(node.value) for node in constants if isinstance(node, ast.Constant))
    cells = re.findall(
        r"^\| (`.*?`) \|", (ROOT / "docs/how-to/troubleshooting.md").read_text(), re.M
    )
    quotes = re.findall(r"`(.*?)`", " ".join(cells))
    assert len(quotes) > 20
    assert [quote for quote in quotes if quote not in said] == []


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page.name, path)


def test_the_readme_links_to_every_page():
    pages = {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")}
    assert pages - {*re.findall(r"\]\(([^)#]*)", (ROOT / "README.md").read_text())} == set()
