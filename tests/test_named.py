import hashlib
import tarfile

import numpy as np
import pytest
from made_up import footage, parts, stained, write_images, write_video
from PIL import Image

import principals
from principals import PrincipalsError
from principals.data import downloads, named, splits
from principals.data.classes import read_classes


def labels(sources):
    return np.array([source.label(at) for source in sources for at in source.indices()])


def test_the_balanced_protocol(digits):
    known = named.parse("mnist:0,2")
    normal, novel = known.test()
    classes = read_classes("mnist", "test")[1]
    assert (splits.size(known.train()), known.eps) == (40, 25 / 255)
    assert set(classes[normal.only]) == {0, 2}
    assert sorted(np.bincount(classes[novel.only])) == [0, 0, 2, 2, 2, 2, 3, 3, 3, 3]
    assert splits.size(named.parse("mnist").train()) == 200


def test_small_groups_cap_their_share():
    assert [len(rows) for rows in named.spread([50, 2, 50], 20)] == [9, 2, 9]
    assert [len(rows) for rows in named.spread([3, 4], 60)] == [3, 4]


def test_the_papers_budgets_follow_from_eps():
    for eps, ratio, frame in ((25, 1.25, 160), (16, 1.16, 120), (8, 1.08, 80), (2, 1.02, 20)):
        budgets = named.Budgets.like(eps / 255)
        assert (budgets.ratio, budgets.frame) == pytest.approx((ratio, frame / 255))


def test_a_folder_in_mvtecs_layout_gives_pixel_auroc(local_model, tmp_path):
    write_images(tmp_path / "train/good", parts(5))
    write_images(tmp_path / "test/good", parts(2, seed=1))
    write_images(tmp_path / "test/stain", stained(parts(3, seed=2)))
    masks = stained(np.zeros((3, 64, 96, 3), np.uint8))[..., 2]
    write_images(tmp_path / "ground_truth/stain", masks, "_mask.png")
    assert splits.size(named.parse(tmp_path).train()) == 5
    assert labels(named.parse(tmp_path).test(balanced=True)).sum() == 2
    audit = principals.audit(local_model, tmp_path, attacks=["fgsm"])
    assert audit.anomalous.sum() == 3
    assert audit.pixel_auroc > 0.95


def test_the_official_video_layouts(tmp_path, monkeypatch):
    monkeypatch.setenv("PRINCIPALS_DATA", str(tmp_path))
    campus, truth = tmp_path / "shanghaitech", np.arange(12) >= 9
    (campus / "training/videos").mkdir(parents=True)
    (campus / "testing/test_frame_mask").mkdir(parents=True)
    write_video(campus / "training/videos/01_001.avi", footage(20), fps=24)
    write_images(campus / "testing/frames/01_0014", footage(12), ".jpg")
    np.save(campus / "testing/test_frame_mask/01_0014.npy", truth.astype(np.uint8))
    ucsd = tmp_path / "UCSD_Anomaly_Dataset.v1p2/UCSDped2"
    write_images(ucsd / "Train/Train001", footage(20), ".tif")
    write_images(ucsd / "Test/Test001", footage(12), ".tif")
    write_images(ucsd / "Test/Test001_gt", truth[:, None, None] * np.eye(8, dtype=np.uint8), ".bmp")
    for name in ("shanghaitech", "ped2"):
        assert splits.size(named.parse(name).train()) == 20
        assert np.array_equal(labels(named.parse(name).test()), truth)
    np.save(campus / "testing/test_frame_mask/01_0014.npy", truth[1:])
    with pytest.raises(PrincipalsError, match="11 labels for 12 frames"):
        named.parse("shanghaitech").test()


def test_a_missing_set_is_fetched_with_its_checksum(tmp_path, monkeypatch):
    monkeypatch.undo()
    (tmp_path / "set").mkdir()
    Image.new("L", (2, 2)).save(tmp_path / "set/a.png")
    with tarfile.open(archive := tmp_path / "set.tar.gz", "w:gz") as tar:
        tar.add(tmp_path / "set", "set")

    def local_copy(url, target, _):
        with open(target, "wb") as file:
            file.write(archive.read_bytes())

    monkeypatch.setattr("pooch.core.choose_downloader", lambda *_, **__: local_copy)
    folder, url = tmp_path / "cache/set", "https://example.invalid/set.tar.gz"
    with pytest.raises(PrincipalsError, match="checksum differs"):
        downloads.fetch_archive(folder, url, "md5:" + "0" * 32)
    downloads.fetch_archive(folder, url, "md5:" + hashlib.md5(archive.read_bytes()).hexdigest())
    assert [path.name for path in folder.parent.rglob("*")] == ["set", "a.png"]


def test_the_real_sets(real_data):
    for name, train, normal, anomalous in (
        ("mnist:2", 5958, 1032, 1032),
        ("mvtec:bottle", 209, 20, 63),
        ("ped2", 2550, 362, 1648),
    ):
        known = named.parse(name)
        assert splits.size(known.train()) == train
        assert np.bincount(labels(known.test())).tolist() == [normal, anomalous]


def test_a_short_fit_on_real_digits_beats_the_paper_by_proof(real_data):
    model = principals.fit("mnist:2", steps=500)
    auroc = principals.audit(model, "mnist:2", attacks=["pgd"], steps=10, limit=200).auroc
    assert auroc.clean >= auroc.attacked >= auroc.certified > 0.85


@pytest.mark.parametrize("name", ["set/inner/a.txt", "../outside.txt"])
def test_an_archive_is_unpacked_only_into_its_folder(name, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("content")
    with tarfile.open(tmp_path / "set.tar", "w") as archive:
        archive.add(tmp_path / "a.txt", name)
    monkeypatch.setattr(downloads, "_download", lambda *_: tmp_path / "set.tar")
    if name.startswith(".."):
        with pytest.raises(PrincipalsError, match="not safe to unpack"):
            downloads.fetch_archive(tmp_path / "set", "set.tar", "")
        assert not (tmp_path / "outside.txt").exists()
    else:
        downloads.fetch_archive(tmp_path / "set", "set.tar", "")
        assert (tmp_path / name).read_text() == "content"
