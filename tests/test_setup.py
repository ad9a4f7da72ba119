"""The Makefile, with a stand-in for Python that builds no real environment and fetches nothing."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")

STAND_IN = """#!/bin/sh
echo "$(basename "$0") $*" >> calls
case "$1" in
  -c) exit {too_old} ;;
  --version) echo "Python {version}" ;;
  show) exit 1 ;;
  -m) rm -rf .venv; mkdir -p .venv/bin
      for name in python pip principals; do cp "$0" .venv/bin/$name; done ;;
esac
"""


@pytest.fixture
def make(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt", ".python-version"):
        shutil.copy(Path(__file__).parents[1] / name, tmp_path)

    def run(version):
        python, calls = tmp_path / "given", tmp_path / "calls"
        python.write_text(STAND_IN.format(version=version, too_old=int(version == "3.13.5")))
        python.chmod(0o755)
        calls.write_text("")
        command, env = ["make", "demo", f"PYTHON={python}"], {"PATH": os.environ["PATH"]}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        return done, calls.read_text()

    return run


def test_an_old_python_is_named_and_leaves_nothing_behind(make, tmp_path):
    done, _ = make("3.13.5")
    assert done.returncode
    assert "needs Python 3.14 or newer" in done.stderr
    assert "Python 3.13.5" in done.stderr
    assert not (tmp_path / ".venv").exists()


def test_it_announces_the_download_and_installs_once(make):
    done, calls = make("3.14.0")
    assert "3 GB" in done.stdout
    assert calls.index("pip install") < calls.index("principals demo")
    done, calls = make("3.14.0")
    assert (done.returncode, "pip install" in calls, "-m venv" in calls) == (0, False, False)


@pytest.mark.parametrize("broken", ["python", "pip"])
def test_a_broken_environment_is_built_again(broken, make, tmp_path):
    make("3.14.0")
    (tmp_path / ".venv/bin" / broken).write_text("#!/bin/sh\nexit 1\n")
    _, calls = make("3.14.0")
    assert calls.index("-m venv --clear") < calls.index("pip install")
