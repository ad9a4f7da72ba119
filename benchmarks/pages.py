"""Writes the docs' generated tables from the records, after taking in a run of `principals bench`.

    python benchmarks/pages.py                           # only write the pages
    python benchmarks/pages.py runs                      # every table in runs/, and its cells
    python benchmarks/pages.py runs table1 --label paper # this one, beside the earlier Table 1

On each page, it replaces what follows MARK.
"""

import argparse
import json
import re
import shutil
from collections import defaultdict
from pathlib import Path

import records

from principals.bench import EXPERIMENTS
from principals.support import storage

DOCS = Path(__file__).resolve().parents[1] / "docs"
MARK = "<!-- benchmarks/pages.py writes the rest of this page from benchmarks/records.jsonl. -->"


def put_table(page, heading, text):
    """Record some Markdown for docs/PAGE.md. It replaces any under the same heading."""
    records.put("table", f"{page}: {heading}", {"page": page, "heading": heading, "text": text})


def take_experiment(out, name, label=None):
    """Record what `principals bench NAME --out OUT` wrote, and copy its figure."""
    text = (out / f"{name}.md").read_text(encoding="utf-8").partition("\n")[2].strip()
    if (picture := out / f"{name}.png").exists():
        copy = f"figures/{name}{f'-{label}' if label else ''}.png"
        shutil.copyfile(picture, DOCS / copy)
        text = text.replace(f"]({picture.name})", f"]({copy})")
    heading = re.sub(r"(\d+)", r" \1", name.removeprefix("leak-")).capitalize()
    put_table(
        "leaking-results" if name.startswith("leak-") else "paper-results",
        f"{heading} ({label})" if label else heading,
        f"{EXPERIMENTS[name].title}.\n\n{text}",
    )


def take_cells(out):
    """Record each trained model of a run. It replaces an older one with the same settings."""
    for file in sorted(out.glob("cells/[!.]*.json"), key=lambda file: file.stat().st_mtime):
        record = json.loads(file.read_bytes())
        records.put("cell", _settings(record["cell"]), record)


def _settings(cell):
    return " ".join(
        _settings(value) if isinstance(value, dict) else f"{name}={value}"
        for name, value in cell.items()
        if value is not None
    )


def texts():
    """What each page with generated tables should hold, by its path."""
    sections = defaultdict(list)
    tables = records.read("table").values()
    for table in sorted(tables, key=lambda table: not table["heading"].startswith("Table")):
        sections[DOCS / f"{table['page']}.md"].append(f"## {table['heading']}\n\n{table['text']}")
    found = {}
    for path, parts in sections.items():
        written = path.read_text(encoding="utf-8").partition(MARK)[0].rstrip()
        found[path] = "\n\n".join([written, MARK, *parts]) + "\n"
    return found


def write():
    """Bring the pages up to date."""
    for path, text in texts().items():
        storage.write_text(path, text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", nargs="?", type=Path, help="the folder of a run")
    parser.add_argument("names", nargs="*", help="its experiments to take; all")
    parser.add_argument("--label", help="sets these tables apart from others of the same name")
    arguments = parser.parse_args()
    if out := arguments.out:
        names = arguments.names or [name for name in EXPERIMENTS if (out / f"{name}.md").exists()]
        if not names or not set(names) <= {*EXPERIMENTS} & {path.stem for path in out.glob("*.md")}:
            parser.error(f"{out} does not hold those tables from principals bench")
        take_cells(out)
        for name in names:
            take_experiment(out, name, arguments.label)
    write()
