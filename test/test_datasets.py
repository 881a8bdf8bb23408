"""Readers of the NYU Depth v2 and Middlebury formats, and of directories with ground truth."""

import numpy as np
import pytest
from scenes import create_texture

from hcgnet_ros.io.datasets import open_dataset, read_ground_truth_dataset
from hcgnet_ros.io.images import write_color, write_depth
from hcgnet_ros.utils.errors import InputError

COLOR = create_texture(60, 80)[::10, ::10].copy()


def test_open_dataset_transposes_nyu_frames_and_splits_them_as_in_the_paper(tmp_path):
    h5py = pytest.importorskip("h5py")
    depth = np.linspace(1, 2, 48, dtype=np.float32).reshape(6, 8)
    with h5py.File(tmp_path / "nyu.mat", "w", userblock_size=512) as file:
        file["images"] = np.tile(COLOR.T, (1003, 1, 1, 1))
        file["depths"] = depth.T + np.arange(1003, dtype=np.float32)[:, None, None]
    training, testing = (open_dataset(tmp_path / "nyu.mat", for_training) for for_training in (True, False))
    assert (len(training), list(testing)) == (1000, ["1000", "1001", "1002"])
    color, ground_truth = testing["1001"]()
    np.testing.assert_array_equal(color, COLOR)
    np.testing.assert_array_equal(ground_truth, depth + 1001)
    (tmp_path / "old.mat").write_text("MATLAB 5.0 MAT-file")
    with pytest.raises(InputError, match=r"old\.mat is not NYU's"):
        open_dataset(tmp_path / "old.mat", True)


@pytest.mark.parametrize(("name", "header_scale"), [("disp0.pfm", "-0.003922"), ("disp0GT.pfm", "-1.0")])
def test_open_dataset_converts_middlebury_disparity_and_ignores_the_pfm_scale(tmp_path, name, header_scale):
    scene = tmp_path / "Piano-perfect"
    disparity = np.full((6, 8), 80, "<f4")
    disparity[0] = 180, *[np.inf] * 7
    write_color(scene / "im0.png", COLOR)
    (scene / name).write_bytes(f"Pf\n8 6\n{header_scale}\n".encode() + disparity[::-1].tobytes())
    (scene / "calib.txt").write_bytes(b"cam0=[2000.0 0 4; 0 2000 3; 0 0 1]\r\ndoffs=20\r\nbaseline=150\r\n")
    for directory in (tmp_path, scene):
        _, ground_truth = open_dataset(directory, True)["Piano-perfect"]()
        np.testing.assert_allclose(ground_truth[:2, :2], [[1.5, np.nan], [3, 3]], rtol=1e-5)


def test_read_ground_truth_dataset_keeps_frames_aligned_when_a_depth_file_is_missing(tmp_path):
    for second in (1, 2, 3):
        depth = np.full((6, 8), second, np.float32)
        write_color(tmp_path / f"color/{second}.000.png", COLOR)
        write_depth(tmp_path / f"truth/{second}.000.png", depth)
        if second > 1:
            write_depth(tmp_path / f"depth/{second}.010.png", depth)
    actual = [(depth[0, 0], ground_truth[0, 0]) for _, depth, ground_truth in read_ground_truth_dataset(tmp_path)]
    assert actual == [(2, 2), (3, 3)]
