import csv
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from principals import PrincipalsError
from principals.bench import EXPERIMENTS, Plan, Scope, fingerprints, runner
from principals.bench.cells import DetectorCell, Measure
from principals.bench.experiments import Entry
from principals.bench.published import published
from principals.methods.autoencoder.settings import PRESETS, Preset

TINY = Scope(data=["mnist"], classes=["1"], steps=2, epochs=1, images=4)


def results(plan):
    return {cell: plan.store.results(cell) for cell in plan.wanted}


def test_every_table_and_figure_is_there():
    names = {*(f"table{n}" for n in range(1, 19)), *(f"figure{n}" for n in range(3, 10))}
    names |= {"leak-table4", "leak-table5", *(f"leak-figure{n}" for n in range(5, 10))}
    assert names <= set(EXPERIMENTS)


@pytest.mark.parametrize(("preset", "images"), [("fair", 4), ("paper", None)])
def test_only_a_short_preset_attacks_soap_on_a_sample(digits, tmp_path, preset, images):
    scope = replace(TINY, preset=preset, defences=["soap", "apae"])
    plan = Plan(["table1", "table2", "table3"], scope, tmp_path)
    for cell, measures in plan.wanted.items():
        attacked = {measure.images for measure in measures if measure.name != "clean"}
        assert attacked == {images if cell.defence == "soap" else None}


def test_the_papers_experiments_run_and_share_their_cells(
    digits, short_training, short_attacks, tmp_path, monkeypatch
):
    monkeypatch.setitem(PRESETS, "fair", Preset(8, 16, 1e-3, 0, 1))
    names = [n for n in EXPERIMENTS if "leak" not in n and n not in ("table8", "audit")]
    scope = replace(TINY, defences=["none", "principals", "certified"])
    plan = Plan(names, scope, tmp_path)
    assert (
        len(plan.wanted)
        < sum(len({e.cell for e in entries}) for entries in plan.entries.values()) / 2
    )
    plan.run()
    assert not any("not run" in path.read_text() for path in plan.write())
    assert all((tmp_path / f"figure{n}.png").exists() for n in range(3, 10))
    rows = list(csv.DictReader((tmp_path / "table1.csv").read_text().splitlines()))
    ours = next(row for row in rows if (row["row"], row["column"]) == ("principals", "pgd"))
    assert (ours["published"], ours["same_classes"]) == ("0.991", "True")


def test_the_supplements_experiments_run(digits, tmp_path, monkeypatch):
    for name, value in (("RADII", (1,)), ("ADAPTIVE_STEPS", 2), ("BISECTIONS", 2)):
        monkeypatch.setattr(f"principals.leaking.evaluation.{name}", value)
    names = ["leak-table5", "table8", *(f"leak-figure{n}" for n in range(5, 10))]
    plan = Plan(names, replace(TINY, defences=["SCE"], images=20), tmp_path)
    plan.run()
    table5, table8, *_ = (path.read_text() for path in plan.write())
    assert "alpha_25" in table5
    assert "principals k_v=64" in table8
    assert "not run" not in table5 + table8
    assert all((tmp_path / f"{name}.png").exists() for name in names[2:])


def test_each_local_worker_sees_a_gpu_of_its_own(monkeypatch):
    dask = pytest.importorskip("distributed")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert runner._gpus() == ["0", "1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    config = pytest.importorskip("dask.config")  # Dask's monitor would look for the made-up cards
    with config.set({"distributed.diagnostics.nvml": False}), runner._executor(2, None):
        seen = dask.get_client().run(os.getenv, "CUDA_VISIBLE_DEVICES")
    assert sorted(seen.values()) == ["3", "5"]


def test_local_workers_keep_freed_memory(monkeypatch):
    dask = pytest.importorskip("distributed")
    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_", raising=False)
    with runner._executor(1, None):
        seen = dask.get_client().run(os.getenv, "MALLOC_TRIM_THRESHOLD_")
    assert [*seen.values()] == [None]


def test_a_rerun_skips_what_is_done_but_never_reuses_a_stale_cell(
    digits, tmp_path, monkeypatch, cli
):
    scope = replace(TINY, defences=["principals"])
    assert "not run" in Plan(["table5"], scope, tmp_path).write()[0].read_text()
    Plan(["table5"], scope, tmp_path).run()
    assert not Plan(["table5"], scope, tmp_path).remaining()
    flags = ("--data", "mnist", "--classes", 1, "--steps", 2, "--defence", "principals")
    run = cli("bench", "table7", *flags, "--out", tmp_path, "--dry-run")
    assert run.out.startswith("1 cells, 1 to run, 0 to train")
    for changed in (
        replace(scope, steps=3),
        replace(scope, seed=1),
        replace(scope, preset="paper"),
    ):
        assert Plan(["table5"], changed, tmp_path).remaining()
    monkeypatch.setitem(PRESETS, "fair", replace(PRESETS["fair"], batch=8))
    assert Plan(["table5"], scope, tmp_path).remaining()


@pytest.fixture
def change_code(tmp_path, monkeypatch):
    def change(file, edit):
        copy = tmp_path / "code"
        shutil.copytree(fingerprints.ROOT, copy, ignore=lambda *_: ["__pycache__"])
        (copy / file).write_text(f"{(copy / file).read_text()}{edit}\n")
        monkeypatch.setattr(fingerprints, "ROOT", copy)
        fingerprints.fingerprint.cache_clear()

    yield change
    fingerprints.fingerprint.cache_clear()


def pretend_to_run(plan):
    ((cell, measures),) = plan.wanted.items()
    plan.store.add(runner.Answer(cell, {cell.result_key(m): {} for m in measures}, b"weights", {}))
    return cell


@pytest.mark.parametrize(
    ("file", "edit", "left"),
    [
        ("attacks/search.py", "# a comment", "0 to run, 0 to train"),
        ("attacks/search.py", "CHANGED = 1", "1 to run, 0 to train"),
        ("methods/certified/guard.py", "CHANGED = 1", "0 to run, 0 to train"),
        ("methods/synthesis/novelties.py", "CHANGED = 1", "1 to run, 1 to train"),
        ("attacks/objectives.py", "CHANGED = 1", "1 to run, 1 to train"),
        ("methods/autoencoder/pieces.py", "CHANGED = 1", "1 to run, 1 to train"),
    ],
)
def test_a_record_lasts_as_long_as_its_method_and_attacks(
    file, edit, left, digits, tmp_path, change_code
):
    pretend_to_run(plan := Plan(["table5"], replace(TINY, defences=["principals"]), tmp_path))
    change_code(file, edit)
    assert left in plan.estimate()


def test_a_transfer_result_lasts_only_as_long_as_its_substitute(digits, tmp_path, change_code):
    cell = pretend_to_run(plan := Plan(["table1"], replace(TINY, defences=["certified"]), tmp_path))
    assert not plan.remaining()
    change_code("methods/autoencoder/objectives/gpnd.py", "CHANGED = 1")
    assert plan.remaining() == {cell.substitute: (), cell: (Measure("transfer"),)}


def test_damaged_weights_are_refused_and_a_record_without_a_checksum_opens(digits, tmp_path):
    store, cell = runner.Store(tmp_path), DetectorCell("mnist:1")
    store.add(runner.Answer(cell, {}, b"weights", {}))
    (weights,), (record,) = tmp_path.glob("*.safetensors"), tmp_path.glob("*.json")
    weights.write_bytes(b"weig\0\0\0")
    with pytest.raises(PrincipalsError, match="damaged"):
        store.weights(cell)
    record.write_text(json.dumps({"format": 1, "results": {"pgd": {"auroc": 0.5}}}))
    assert (store.results(cell), store.weights(cell)) == ({"pgd": {"auroc": 0.5}}, b"weig\0\0\0")


@pytest.mark.parametrize(("defence", "cause"), [("pgd_at", "pgd-at"), ("soap", "no row of table5")])
def test_a_defence_that_matches_no_row_writes_nothing(defence, cause, digits, cli, tmp_path):
    run = cli("bench", "table5", "--data", "mnist", "--defence", defence, "--out", tmp_path / "out")
    assert (run.status, cause in run.err, (tmp_path / "out").exists()) == (2, True, False)


def test_tables_replace_only_tables(digits, tmp_path):
    plan = Plan(["table5", "figure4", "figure8"], TINY, tmp_path)
    assert plan.write() == plan.write()
    for name in ("table5.csv", "figure4.png", "figure8.md"):
        (tmp_path / name).write_text("mine")
        for action in (plan.run, plan.write):
            with pytest.raises(PrincipalsError, match=f"will not overwrite .*{name}"):
                action()
        (tmp_path / name).unlink()


def test_steps_reach_every_detector(digits, tmp_path):
    cells = Plan(["table1"], TINY, tmp_path).wanted
    assert {(cell.method, cell.steps) for cell in cells} == {("ae", 2), ("certified", 2)}


def test_published_figures_match_the_classes_that_ran():
    def lookup(name, classes, **settings):
        cells = (DetectorCell(f"mnist:{normal}", defence="principals") for normal in classes)
        return published([Entry(("mnist", ""), "", c, Measure(name, **settings)) for c in cells])

    assert lookup("pgd", range(10)) == (0.706, True)
    assert lookup("pgd", (1, 4)) == (pytest.approx((0.991 + 0.724) / 2), True)
    assert lookup("fgsm", (1, 4)) == (0.812, False)
    assert lookup("pgd", range(10), steps=50) is None


@pytest.fixture
def cluster(digits, tmp_path):
    """A scheduler and two workers, each in a folder of its own."""
    pytest.importorskip("distributed")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    address, processes = f"tcp://127.0.0.1:{port}", []
    worker = ["worker", address, "--nthreads", "1", "--no-nanny"]
    for at, role in enumerate([["scheduler", "--port", str(port)], worker, worker]):
        (folder := tmp_path / f"node{at}").mkdir()
        command = [sys.executable, "-m", "dask", *role, *local]
        processes.append(subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL))
    yield address, processes[1:]
    for process in processes:
        process.kill()
        process.wait()


def test_a_cluster_gives_the_serial_results_whoever_is_killed(cluster, tmp_path, monkeypatch):
    (address, workers), out = cluster, tmp_path / "spread"
    scope = replace(TINY, classes=["1", "2", "3"], defences=["pgd-at", "principals"])
    flags = ["--data", "mnist", "--classes", "1,2,3", "--steps", "2", "--device", "cpu"]
    flags += ["--defence", "pgd-at", "--defence", "principals"]
    command = [sys.executable, "-m", "principals", "bench", "table5", *flags]
    with subprocess.Popen([*command, "--out", out, "--scheduler", address]) as client:
        deadline = time.monotonic() + 120
        while not list(out.glob("cells/[!.]*.json")) and time.monotonic() < deadline:
            time.sleep(0.02)
        client.kill()
    finished = {path: path.read_bytes() for path in out.glob("cells/[!.]*.json")}
    assert 0 < len(finished) < 6

    add = runner.Store.add

    def add_then_kill(store, answer):
        add(store, answer)
        if workers[0].poll() is None:
            os.kill(workers[0].pid, signal.SIGKILL)

    monkeypatch.setattr(runner.Store, "add", add_then_kill)
    spread, serial = (Plan(["table5"], scope, folder) for folder in (out, tmp_path / "serial"))
    spread.run("cpu", scheduler=address)
    serial.run("cpu")
    assert all(results(serial).values())
    assert results(spread) == results(serial)
    assert all(path.read_bytes() == content for path, content in finished.items())
