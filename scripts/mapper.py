"""Compares raw, bilaterally filtered and upsampled depth in Open3D's RGB-D odometry and TSDF fusion.

    pip install "open3d==0.19.0"
    python scripts/mapper.py [RECORDING]

RECORDING is a directory with color/, registered depth/ and color.yaml, recorded at 30 Hz. Without it, simulated
cameras move through the sample room. docs/downstream.md defines the metrics.
"""

import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import open3d

from hcgnet_ros.cli.options import print_rows
from hcgnet_ros.evaluation.baselines import apply_bilateral_filter, upsample_nearest
from hcgnet_ros.evaluation.camera_protocol import SIMULATED_CAMERAS, simulate_camera
from hcgnet_ros.geometry.camera import Camera, Rig, Transform
from hcgnet_ros.io.calibration import read_rig
from hcgnet_ros.io.images import read_color, read_depth
from hcgnet_ros.io.pairing import list_dataset
from hcgnet_ros.offline.sample_scene import render_room
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.pipeline.outputs import Output
from hcgnet_ros.pipeline.pipeline import Pipeline
from hcgnet_ros.utils.memory import configure_malloc
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage

FRAME_COUNT = 20
FRAME_RATE_HZ = 30
VOXEL_SIZE_M = 0.015
MAX_DEPTH_M = 5.0
ANGULAR_VELOCITY = np.array([-0.08, -0.25, 0.03])  # 15 degrees per second
LINEAR_VELOCITY = np.array([0.3, -0.05, 0.4])  # 0.5 m/s
Frame = tuple[RgbImage, DepthImage]


def compute_pose(index: int) -> Transform:
    """Return the simulated camera's pose at a frame."""
    time_s = index / FRAME_RATE_HZ
    rotation = cv2.Rodrigues(time_s * ANGULAR_VELOCITY)[0]
    return Transform.from_matrix(np.column_stack([rotation, time_s * LINEAR_VELOCITY]))


def apply_methods(frames: Sequence[Frame], camera: Camera) -> Iterator[tuple[str, list[Frame]]]:
    """Yield each method's name, and the frames with its depth."""
    for name, upsample in (("raw", upsample_nearest), ("bilateral", apply_bilateral_filter)):
        yield name, [(color, upsample(color, depth)) for color, depth in frames]
    rig = Rig(camera, camera).rescale_to_image(*frames[0])
    for name, settings in (("hcgnet", Settings()), ("hcgnet, 0.9", Settings(min_confidence=0.9))):
        pipeline = Pipeline(settings)
        processed = []
        for index, (color, depth) in enumerate(frames):
            stamp_ns = 1 + index * 10**9 // FRAME_RATE_HZ
            processed.append((color, pipeline.process_frame(color, depth, rig, Output.DEPTH, stamp_ns).depth))
        yield name, processed


def _convert_frame(frame: Frame, to_intensity: bool) -> object:
    color = open3d.geometry.Image(np.ascontiguousarray(frame[0]))
    depth = open3d.geometry.Image(np.nan_to_num(frame[1]).astype(np.float32))
    return open3d.geometry.RGBDImage.create_from_color_and_depth(color, depth, 1, MAX_DEPTH_M, to_intensity)


def _convert_camera(camera: Camera) -> object:
    return open3d.camera.PinholeCameraIntrinsic(camera.width, camera.height, camera.matrix)


def estimate_motion(source: Frame, target: Frame, camera: Camera) -> Array:
    """Return the 4x4 transform from the source camera to the target camera."""
    odometry = open3d.pipelines.odometry
    images = (_convert_frame(frame, to_intensity=True) for frame in (source, target))
    jacobian = odometry.RGBDOdometryJacobianFromHybridTerm()
    options = odometry.OdometryOption(depth_max=MAX_DEPTH_M)
    return np.asarray(odometry.compute_rgbd_odometry(*images, _convert_camera(camera), np.eye(4), jacobian, options)[1])


def estimate_trajectory(frames: Sequence[Frame], camera: Camera) -> list[Array]:
    """Return the 4x4 camera-to-world poses from frame-to-frame odometry."""
    poses = [np.eye(4)]
    for previous, current in pairwise(frames):
        poses.append(poses[-1] @ estimate_motion(current, previous, camera))
    return poses


def fuse_frames(frames: Sequence[Frame], poses: Sequence[Array], camera: Camera) -> Array:
    """Return the (N, 3) surface points of a TSDF."""
    integration = open3d.pipelines.integration
    volume = integration.ScalableTSDFVolume(VOXEL_SIZE_M, 4 * VOXEL_SIZE_M, integration.TSDFVolumeColorType.RGB8)
    for frame, pose in zip(frames, poses):
        volume.integrate(_convert_frame(frame, to_intensity=False), _convert_camera(camera), np.linalg.inv(pose))
    return np.asarray(volume.extract_point_cloud().points)


def unproject_frames(frames: Sequence[Frame], poses: Sequence[Array], camera: Camera) -> Array:
    """Return the valid pixels of all frames as (N, 3) world points."""
    rays = camera.compute_pinhole_rays()
    clouds = [pose[:3, :3] @ (rays * depth).reshape(3, -1) + pose[:3, 3:] for (_, depth), pose in zip(frames, poses)]
    points = np.hstack(clouds).T
    return np.asarray(points[np.isfinite(points[:, 2])])


def compute_nearest_distances(points: Array, reference: Array) -> Array:
    """Return each point's distance to the nearest reference point."""
    source, target = (open3d.geometry.PointCloud(open3d.utility.Vector3dVector(cloud)) for cloud in (points, reference))
    return np.asarray(source.compute_point_cloud_distance(target))


def evaluate_simulation() -> Iterator[dict[str, object]]:
    """Yield the trajectory and surface errors for each simulated camera and method."""
    camera = Camera.from_focal_length(480, 360, 394)
    poses = [compute_pose(index).matrix for index in range(FRAME_COUNT)]
    true_frames = [render_room(camera, compute_pose(index)) for index in range(FRAME_COUNT)]
    true_surface = unproject_frames(true_frames[::3], poses[::3], camera)
    true_fusion = fuse_frames(true_frames, poses, camera)
    for camera_name in SIMULATED_CAMERAS:
        frames = [
            (color, simulate_camera(camera_name, np.random.default_rng(index), color, depth))
            for index, (color, depth) in enumerate(true_frames)
        ]
        for method, processed in apply_methods(frames, camera):
            position_errors = (np.array(estimate_trajectory(processed, camera)) - poses)[:, :3, 3]
            fusion = fuse_frames(processed, poses, camera)
            surface_errors = compute_nearest_distances(fusion, true_surface)
            is_covered = compute_nearest_distances(true_fusion, fusion) < 2 * VOXEL_SIZE_M
            yield {
                "camera": camera_name,
                "depth": method,
                "drift_mm": 1000 * float(np.sqrt(np.square(position_errors).sum(1).mean())),
                "surface_mm": 1000 * float(surface_errors.mean()),
                "false_percent": 100 * float(np.mean(surface_errors > 2 * VOXEL_SIZE_M)),
                "complete_percent": 100 * float(is_covered.mean()),
            }


def evaluate_recording(directory: Path) -> Iterator[dict[str, object]]:
    """Yield self-consistency metrics for each method, since a recording has no ground truth."""
    frames = [(read_color(files.color), read_depth(files.depth)) for files in list_dataset(directory)]
    camera = read_rig(directory).color
    for method, processed in apply_methods(frames, camera):
        poses = estimate_trajectory(processed, camera)
        loop_errors = []
        for index in range(0, len(processed) - 2, 2):
            direct_motion = estimate_motion(processed[index + 2], processed[index], camera)
            loop_errors.append(np.linalg.norm((np.linalg.inv(poses[index + 2]) @ poses[index] @ direct_motion)[:3, 3]))
        points = unproject_frames(processed[::3], poses[::3], camera)[::20]
        surface_errors = compute_nearest_distances(points, fuse_frames(processed, poses, camera))
        yield {
            "depth": method,
            "loop_mm": 1000 * float(np.median(loop_errors)),
            "surface_mm": 1000 * float(np.median(surface_errors)),
            "off_percent": 100 * float(np.mean(surface_errors > 2 * VOXEL_SIZE_M)),
        }


if __name__ == "__main__":
    configure_malloc()
    print_rows(list(evaluate_recording(Path(sys.argv[1])) if sys.argv[1:] else evaluate_simulation()), as_json=False)
