import json
import os
from pathlib import Path
from typing import NamedTuple

import pytest
from made_up import footage, parts, rings, stained, write_digits, write_dinov2, write_images

import principals
from principals.attacks import catalogue
from principals.attacks.gradient import auto_pgd
from principals.attacks.search import square
from principals.cli import main
from principals.methods import certified

SHARED = Path(__file__).resolve().parents[2] / "shared/data"


class Run(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Run(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture(autouse=True)
def _no_downloads(monkeypatch):
    def refuse(url, *_):
        raise OSError(f"tests may not download {url}")

    monkeypatch.setattr("pooch.retrieve", refuse, raising=False)


@pytest.fixture(scope="session", autouse=True)
def backbone(tmp_path_factory):
    """A tiny random DINOv2 stands in for the default backbone, so that nothing is downloaded."""
    folder = str(write_dinov2(tmp_path_factory.mktemp("backbone")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("principals.methods.pretrained.hub.DEFAULT_BACKBONE", folder)
        patch.setattr("principals.methods.pretrained.head.STEPS", 40)
        yield folder


@pytest.fixture(scope="session", autouse=True)
def _small_batches():
    """A batch holds as many of the tests' small pictures as it would of real ones."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("principals.methods.certified.recipes.local.BATCH_PIXELS", 8 * 64 * 96)
        patch.setattr("principals.methods.certified.recipes.video.BATCH_PIXELS", 8 * 48 * 64)
        yield


@pytest.fixture
def short_training(monkeypatch):
    monkeypatch.setattr("principals.methods.pretrained.head.STEPS", 5)
    monkeypatch.setattr("principals.selfcheck.CHANCE", 0)  # such short fits may learn nothing
    monkeypatch.setattr("principals.methods.pretrained.method.backbone_side", lambda _: 56)
    monkeypatch.setattr("principals.methods.paired.LOCAL_STEPS", 5)
    monkeypatch.setattr("principals.methods.autoencoder.method.QUICK_STEPS", 3)
    monkeypatch.setattr("principals.methods.autoencoder.approximator.STEPS", 4)
    for recipe in certified.RECIPES.values():
        monkeypatch.setattr(recipe, "default_steps", 10)


@pytest.fixture
def short_attacks(monkeypatch):
    """For tests that run Square or Auto-PGD, but do not judge their strength."""
    monkeypatch.setattr(catalogue, "square", lambda aim, box, _: square(aim, box, 10))
    monkeypatch.setattr(catalogue, "auto_pgd", lambda aim, box, *_: auto_pgd(aim, box, 3))


@pytest.fixture
def real_data(monkeypatch):
    root = Path(os.environ.get("PRINCIPALS_DATA", SHARED))
    if not all((root / name).is_dir() for name in ("mnist", "mvtec/bottle", "ped2")):
        pytest.skip("needs mnist, mvtec/bottle and ped2 in $PRINCIPALS_DATA or ../shared/data")
    monkeypatch.setenv("PRINCIPALS_DATA", str(root))
    return root


@pytest.fixture(scope="session")
def whole_model():
    return principals.fit(rings(120), eps=8 / 255, steps=200)


@pytest.fixture(scope="session")
def local_model():
    return principals.fit(parts(300), method="certified", steps=200)


@pytest.fixture(scope="session")
def paired_model(backbone):
    return principals.fit(parts(60), steps=200)


@pytest.fixture(scope="session")
def video_model():
    return principals.fit([footage(60, seed) for seed in range(5)], fps=10, steps=200)


@pytest.fixture(scope="session")
def ae_model():
    return principals.fit(rings(120), method="principals", eps=8 / 255, steps=40)


@pytest.fixture(scope="session")
def line(tmp_path_factory, local_model):
    """A folder with a model of parts, and good and bad images that it has not seen."""
    folder = tmp_path_factory.mktemp("line")
    local_model.save(folder / "model.safetensors")
    write_images(folder / "good", parts(6, seed=1))
    write_images(folder / "bad", stained(parts(6, seed=2)))
    return folder


@pytest.fixture
def digits(tmp_path, monkeypatch):
    monkeypatch.setenv("PRINCIPALS_DATA", str(write_digits(tmp_path / "data")))
