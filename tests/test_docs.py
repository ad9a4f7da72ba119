"""The docs' examples run, and the package works away from this checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from made_up import bars, footage, parts, rings, stained, write_images, write_video

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def desk(short_training, short_attacks, tmp_path, monkeypatch):
    """The folders that the examples speak of."""
    monkeypatch.chdir(tmp_path)
    folders = {"good": parts(20), "new/good": parts(4, 1), "new/bad": stained(parts(4, 2))}
    for name, images in (folders | {"classes/a": rings(20), "classes/b": bars(20)}).items():
        write_images(tmp_path / name, images)
    for name in ("footage", "today"):
        (tmp_path / name).mkdir()
        write_video(tmp_path / name / "gate.mov", footage(40))
    (tmp_path / "today.csv").write_text("video,first_frame,last_frame\ngate.mov,30,39\n")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, desk, cli):
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(code, {"camera": lambda: iter(footage(8))})
        for command in code.splitlines() if language == "sh" else ():
            run = cli(*shlex.split(command)[1:])
            assert run.status == 0, (command, run.err)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_patchcore_example(tmp_path):
    hub = pytest.importorskip("transformers")
    import audit_patchcore

    config = hub.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8, 8], depths=[1, 1, 1])
    hub.ResNetModel(config).save_pretrained(tmp_path / "backbone")
    write_images(tmp_path / "train/good", parts(8))
    write_images(tmp_path / "test/good", parts(3, 1))
    write_images(tmp_path / "test/stain", stained(parts(3, 2)))
    audit = audit_patchcore.main(tmp_path, backbone=tmp_path / "backbone", side=64)
    assert (audit.scores["attacked"][:3] > audit.scores["clean"][:3]).all()


def test_an_installed_wheel_fits_scores_and_has_its_data_files(tmp_path):
    shutil.copytree(
        ROOT / "src", tmp_path / "project/src", ignore=shutil.ignore_patterns("*.egg-info")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "project")
    site = tmp_path / "site"
    write_images(tmp_path / "good", rings(12))
    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    install = [sys.executable, "-m", "pip", "install", *offline, "--target", site]
    subprocess.run([*install, tmp_path / "project"], check=True)
    code = "import principals as p; print(p.__file__, len(p.fit('good', steps=2).score('good')))"
    env = {**os.environ, "PYTHONPATH": str(site)}
    run = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert run.stdout.split() == [str(site / "principals/__init__.py"), "12"], run.stderr
    assert (site / "principals/report/page.html").exists()
    assert (site / "principals/bench/published.csv").exists()


def test_the_walk_throughs_pictures_can_be_drawn(tmp_path):
    import washers

    washers.main(tmp_path, good=2, each=1)
    assert len({path.read_bytes() for path in tmp_path.rglob("*.png")}) == 8
