"""The manual's links lead somewhere, and its list of blind spots is complete."""

import ast
import re
from pathlib import Path

import pytest

from sidecar.model import Kind

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

# Where a blind spot's code is written: as the first argument of these, or as a key of a dict of troubles.
TAKE_A_CODE = {"BlindSpot", "summed_up"}
DICTS_BY_CODE = {"troubles", "_troubles"}
PASS_A_CODE_ON = {"reporter.py", "sources/files/naming.py", "sources/metrics_files.py", "sources/saved.py"}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    assert [link for link in relative_links(page) if not resolves(link, page)] == []


def test_the_readme_leads_to_every_page():
    linked = {link.partition("#")[0] for link in relative_links(ROOT / "README.md")}
    assert {f"docs/{page.name}" for page in PAGES[2:]} - linked == set()


def test_every_alert_has_its_runbook():
    runbooks = re.findall(r"runbook: (docs/\S+)", (ROOT / "deploy/prometheus/alerts.yml").read_text())
    runbooks += [f"docs/incidents.md#{kind}" for kind in Kind]
    assert [link for link in runbooks if not resolves(link, ROOT / "README.md")] == []


def name_of(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def code_expressions(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and name_of(node.func) in TAKE_A_CODE:
            yield node.args[0]
        elif isinstance(node, ast.Subscript) and name_of(node.value) in DICTS_BY_CODE:
            yield node.slice
        elif isinstance(node, ast.Assign) and name_of(node.targets[0]) in DICTS_BY_CODE:
            yield from getattr(node.value, "keys", [])


def test_the_page_of_blind_spots_lists_exactly_the_codes_in_the_source():
    codes, passing_on = set(), set()
    for path in (ROOT / "sidecar").rglob("*.py"):
        source = path.read_text()
        if not any(name in source for name in TAKE_A_CODE):
            continue
        for expression in code_expressions(ast.parse(source)):
            if isinstance(expression, ast.Constant):
                codes.add(expression.value)
            else:
                passing_on.add(str(path.relative_to(ROOT / "sidecar")))
    assert passing_on == PASS_A_CODE_ON, "A code is passed through a variable: teach this test where it is written."

    first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/blind-spots.md").read_text(), re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", " ".join(first_cells))) == sorted(codes)
