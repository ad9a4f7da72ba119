"""The project's own records, and the pages that are generated from them."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pages
import pytest
import records

from principals.bench import Plan, Scope


@pytest.fixture
def empty(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "FILE", tmp_path / "records.jsonl")
    monkeypatch.setattr(pages, "DOCS", shutil.copytree(pages.DOCS, tmp_path / "docs"))


def test_the_pages_hold_what_the_records_do():
    texts = pages.texts()
    assert {"paper-results.md", "leaking-results.md"} <= {path.name for path in texts}
    for path, text in texts.items():
        assert path.read_text(encoding="utf-8") == text, "run python benchmarks/pages.py"
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        anchors = {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}
        assert set(re.findall(r"\]\(#(.*?)\)", text)) <= anchors


def test_records_are_replaced_by_key_and_none_is_lost_to_another_writer(empty):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: records.put("fit", f"task {n}", {"auroc": n}), range(12)))
    records.put("fit", "task 2", {"auroc": 0.5})
    records.put("other", "task 2", {})
    records.drop("fit", "task 0")
    assert [record["auroc"] for record in records.read("fit").values()] == [1, 0.5, *range(3, 12)]


def test_a_run_replaces_its_tables_and_keeps_the_written_text(empty, digits, tmp_path):
    scope = Scope(data=["mnist"], classes=["1"], defences=["none"], steps=1, images=4)
    plan = Plan(["figure6"], scope, out := tmp_path / "runs")
    plan.run()
    row = plan.write()[0].read_text().splitlines()[4]
    page = pages.DOCS / "paper-results.md"
    written = page.read_text().partition(pages.MARK)[0]
    for label in (None, "short", None):
        pages.take_cells(out)
        pages.take_experiment(out, "figure6", label)
    pages.write()
    start, _, tables = page.read_text().partition(pages.MARK)
    assert (start, tables.count(row), len(records.read("cell"))) == (written, 2, 1)
    assert re.findall("^## .*", tables, re.MULTILINE) == ["## Figure 6", "## Figure 6 (short)"]
    for link in re.findall(r"\]\((.*png)\)", tables):
        assert (pages.DOCS / link).read_bytes() == (out / "figure6.png").read_bytes()
