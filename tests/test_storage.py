"""Damaged files are refused, and an output replaces only an earlier one of its own kind."""

import json
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from safetensors.torch import save_file

import principals
from principals import PrincipalsError
from principals.report import figures
from principals.support import storage
from principals.support.outputs import RECOGNISERS
from principals.support.pictures import PictureFolder

HERE = Path(__file__).parent
META = {"threshold": 1.25, "sizes": (3, 4), "by": {10: "a", 9: "b"}}
TENSORS = {
    "weight": torch.arange(6.0).view(2, 3).T,
    "half": torch.ones(2, dtype=torch.bfloat16),
    "scalar": torch.tensor(7),
    "flags": torch.tensor([True]),
    "empty": torch.zeros(0, 2),
}


def test_no_changed_byte_changes_what_is_read(tmp_path):
    path = tmp_path / "file"
    storage.write_container(path, "model", 3, META, TENSORS)
    whole, refused = path.read_bytes(), 0
    version, meta, tensors = storage.read_container(path, "model", 3)
    assert (version, meta) == (3, json.loads(json.dumps(META)))
    torch.testing.assert_close(tensors, TENSORS, atol=0, rtol=0)
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        try:
            storage.read_container(path, "model", 3)
        except PrincipalsError:
            refused += 1
    assert refused == len(whole)


def test_a_new_model_needs_a_checksum_and_finite_values(tmp_path):
    path = tmp_path / "file"
    save_file({"a": torch.ones(1)}, path, {"principals": '{"kind": "model", "format": 3}'})
    with pytest.raises(PrincipalsError, match="no checksum"):
        storage.read_container(path, "model", 3)
    for value in (torch.nan, torch.inf, -torch.inf):
        storage.write_container(path, "model", 3, {}, {"a": torch.tensor([0, value, *range(40)])})
        with pytest.raises(PrincipalsError, match="NaN or infinite"):
            storage.read_container(path, "model", 3)


@pytest.mark.parametrize("path", sorted(HERE.glob("format*/*.safetensors")), ids=lambda p: p.stem)
def test_a_released_file_opens_unless_its_second_half_is_zeros(path, tmp_path):
    load = principals.leaking.Basis.load if path.stem == "basis" else principals.load
    load(path).save(tmp_path / "new")
    for whole in (path.read_bytes(), (tmp_path / "new").read_bytes()):
        (tmp_path / "cut").write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
        with pytest.raises(PrincipalsError, match="is damaged"):
            load(tmp_path / "cut")


@pytest.mark.parametrize("kind", [*RECOGNISERS, "model"])
def test_other_peoples_files_are_not_replaced(kind, tmp_path):
    texts = {
        "package.json": '{"name": "mine", "format": 1}',
        "index.html": "<title>Robustness audit</title>",
        "scores.jsonl": '{"path": "a.png", "score": 1}',
        "table1.md": "# table1: my notes\n\nMine.",
        "table1.csv": "data,row\n",
        "net.onnx": "threshold reading spec",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    Figure((1, 1)).savefig(tmp_path / "table1.png", dpi=10)
    for path in tmp_path.iterdir():
        with pytest.raises(PrincipalsError, match="will not overwrite"):
            storage.check_output(path, kind)


def test_a_figure_is_told_from_other_pictures_of_ours(tmp_path):
    figures.save(Figure((1, 1)), tmp_path / "figure.png")
    assert RECOGNISERS["figure"](tmp_path / "figure.png")
    heat, image = PictureFolder(tmp_path, []), Image.new("L", (2, 2))
    assert heat.save(image, "a.png") == heat.save(image, "a.png")
    assert not RECOGNISERS["figure"](heat.save(image, "a.png"))
    with pytest.raises(PrincipalsError, match="earlier heat map"):
        PictureFolder(tmp_path, [], "attacked image").save(image, "a.png")


def test_an_unmarked_figure_is_known_by_the_bench_page_that_shows_it(tmp_path):
    Figure((1, 1)).savefig(tmp_path / "figure8.png", dpi=10)
    (tmp_path / "figure8.md").write_text("# figure8: Title\n\n![Title](figure8.png)\n")
    assert RECOGNISERS["bench figure"](tmp_path / "figure8.png")


def test_two_outputs_cannot_share_a_path(tmp_path):
    with pytest.raises(PrincipalsError, match="of its own"):
        storage.check_outputs({"audit record": tmp_path / "a", "audit report": tmp_path / "a"})
