"""`DepthPipeline`, the mask, and the checks of the pipeline's input."""

import logging

import numpy as np
import pytest
from scenes import add_depth_noise, create_box_scene, create_texture, downsample_image

from hcgnet_ros import DepthPipeline
from hcgnet_ros.cli.main import main
from hcgnet_ros.geometry.camera import Transform
from hcgnet_ros.io.images import read_color, read_depth
from hcgnet_ros.offline.sample_scene import create_sample_rig, render_room
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.pipeline.frame_geometry import create_registered_rig
from hcgnet_ros.pipeline.outputs import MaskValue, Output
from hcgnet_ros.pipeline.pipeline import Pipeline
from hcgnet_ros.pipeline.validation import is_block_replicated
from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.resize import resize_nearest


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline(Settings(device="cpu"))


@pytest.mark.compatibility
def test_mask_separates_measured_filled_and_invalid_pixels(pipeline):
    color, true_depth = create_box_scene()
    depth = add_depth_noise(downsample_image(true_depth, 2))
    depth[10, 10] = depth[80:110, 5:35] = np.nan
    frame = pipeline.process_frame(color, depth, None, Output.DEPTH | Output.MASK)
    assert frame.mask[[20, 190, 5], [20, 40, 5]].tolist() == [MaskValue.FILLED, MaskValue.INVALID, MaskValue.MEASURED]
    np.testing.assert_array_equal(frame.mask > 0, np.isfinite(frame.depth))
    measured = resize_nearest(depth, color.shape) > 0
    np.testing.assert_array_equal(frame.mask == MaskValue.MEASURED, measured & np.isfinite(frame.depth))


def test_zero_fill_reach_also_limits_the_temporal_filter():
    pipeline = Pipeline(Settings(fill_reach=0))
    color = create_texture(120, 160) // 2 + 50
    depth = add_depth_noise(np.full((120, 160), 2, np.float32))
    rig = create_registered_rig(color.shape, depth.shape)
    pipeline.process_frame(color, depth, rig, Output.DEPTH, 1)
    depth[5::20, 5::20] = np.nan
    assert MaskValue.FILLED not in pipeline.process_frame(color, depth, rig, Output.MASK, 33_000_000).mask


def test_status_does_not_outlive_the_depth_output(pipeline):
    pipeline.process_frame(*create_box_scene(48, 64), None, Output.DEPTH)
    assert pipeline.status.valid_percent > 90
    pipeline.process_frame(*create_box_scene(48, 64), None, Output.COLOR)
    assert np.isnan(pipeline.status.valid_percent)


def test_output_that_was_not_requested_raises(pipeline):
    frame = pipeline.process_frame(*create_box_scene(48, 64), None, Output.MASK)
    with pytest.raises(KeyError, match="DEPTH"):
        _ = frame.depth


def test_depth_pipeline_equals_the_upsample_command(data, tmp_path):
    directory = data / "cameras/azure_kinect"
    paths = {"color": directory / "color/0000.jpg", "depth": directory / "depth/0000.png", "out": tmp_path / "out.npy"}
    options = [f"--{name}={path}" for name, path in paths.items()]
    assert main(["upsample", *options, f"--calibration={directory}"]) == 0
    millimeters = np.nan_to_num(1000 * read_depth(paths["depth"])).round().astype(np.uint16)
    frame = DepthPipeline(directory, cloud_stride=1)(read_color(paths["color"]), millimeters)
    np.testing.assert_array_equal(frame.depth, np.load(paths["out"]))
    np.testing.assert_array_equal(frame.cloud[..., 2], frame.depth)
    assert frame.confidence.shape == frame.mask.shape == frame.color.shape[:2] == frame.camera.shape == (720, 1280)


def test_depth_pipeline_rejects_unknown_parameters(tmp_path):
    with pytest.raises(InputError, match="max_dept"):
        DepthPipeline(tmp_path, max_dept=3)


@pytest.mark.parametrize("factor", [2, 2.5, 4])
def test_block_replicated_depth_logs_a_warning(factor, caplog):
    color, true_depth = render_room(create_sample_rig(320, 240).color, Transform())
    native = add_depth_noise(downsample_image(true_depth, factor))
    for depth in (native, resize_nearest(native, color.shape)):
        with caplog.at_level(logging.WARNING):
            rig = create_registered_rig(color.shape, depth.shape)
            Pipeline(Settings()).process_frame(color, depth, rig, Output.REGISTERED_DEPTH)
        assert ("already enlarged" in caplog.text) == (depth is not native)


def test_native_depth_is_not_block_replicated(data):
    images = [read_depth(min(directory.glob("*.png"))) for directory in data.glob("cameras/*/depth")]
    images.append(render_room(create_sample_rig(320, 240).color, Transform())[1].round(3))
    assert [is_block_replicated(depth) for depth in images] == [False] * len(images)
