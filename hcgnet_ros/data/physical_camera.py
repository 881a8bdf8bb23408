"""Depth cameras simulated by their measurement principle, whose errors are spatially correlated as real ones are."""

from enum import Enum

import cv2
import numpy as np
import torch
from numpy.random import Generator

from hcgnet_ros.data.random_utils import sample_log_uniform, sample_smooth_noise, sample_white_noise
from hcgnet_ros.data.statistical_camera import (
    SimulatedDepth,
    compute_occlusion_mask,
    resample_depth,
    resize_mask,
    sample_occlusion_mask,
)
from hcgnet_ros.models.paper.sensor_adapter import fill_holes
from hcgnet_ros.utils.resize import resize_image, resize_nearest
from hcgnet_ros.utils.types import Array, DepthImage, RgbImage


class SensorType(str, Enum):
    """The measurement principle of a depth camera."""

    TOF = "tof"
    PHONE_LIDAR = "phone_lidar"
    ACTIVE_STEREO = "active_stereo"
    STRUCTURED_LIGHT = "structured_light"


TRIANGULATION_SENSORS = (SensorType.ACTIVE_STEREO, SensorType.STRUCTURED_LIGHT)
_DISPARITY_COUNT = 48


def sample_sensor_type(rng: Generator, scale_factor: float) -> SensorType:
    """Return a sensor type that exists at `scale_factor`. No triangulating camera has one above 5."""
    if rng.random() < np.interp(scale_factor, (1.6, 2, 3.4, 5), (0.72, 0.5, 0.25, 0)):
        return SensorType.ACTIVE_STEREO if rng.random() < 0.5 else SensorType.STRUCTURED_LIGHT
    return SensorType.PHONE_LIDAR if scale_factor > 4 and rng.random() < 0.15 else SensorType.TOF


def simulate_depth_camera(
    rng: Generator, color: RgbImage, ground_truth: DepthImage, shape: tuple[int, int], sensor_type: SensorType
) -> SimulatedDepth:
    """Return the depth image of `shape`, registered to `color`, of a camera of `sensor_type` with random parameters."""
    scale_factor = ground_truth.shape[1] / shape[1]
    occluded = np.zeros(ground_truth.shape, bool)
    occluded_lr = np.zeros(shape, bool)
    scene = fill_holes(torch.from_numpy(ground_truth)).numpy()
    if not scene.all():
        return SimulatedDepth(np.full(shape, np.nan, np.float32), occluded_lr, occluded)
    # Infrared albedo follows the color texture, but dark dyes often reflect infrared well.
    min_albedo = sample_log_uniform(rng, 0.02, 0.6)
    albedo = min_albedo + (1 - min_albedo) * (color[..., rng.integers(3)] / np.float32(255)) ** rng.uniform(1, 2.2)
    if sensor_type in TRIANGULATION_SENSORS:
        # A driver that registers depth to a larger color image repeats depth pixels.
        repetition = rng.uniform(1.1, 1.9) if scale_factor < 1.3 and rng.random() < 0.3 else 1
        native_shape = (round(shape[0] / repetition), round(shape[1] / repetition))
        albedo = resize_image(albedo, native_shape, cv2.INTER_AREA)
        is_stereo = sensor_type == SensorType.ACTIVE_STEREO
        depth = _simulate_triangulation(rng, albedo, resample_depth(scene, native_shape), is_stereo)
        depth = resize_nearest(depth, shape)
        if rng.random() < 0.3:  # Calibration error
            dx, dy = np.rint(rng.normal(0, 1.1, 2) / scale_factor).tolist()
            depth = _warp(depth, dx, dy, cv2.INTER_NEAREST)
    elif sensor_type == SensorType.PHONE_LIDAR:
        depth = _simulate_phone_lidar(rng, scene, shape)
    else:
        depth = _simulate_time_of_flight(rng, albedo, scene, shape)
        if rng.random() < 0.5:  # Occlusion shadows from registration
            focal_baseline = sample_log_uniform(rng, 4, 50) * float(np.median(scene[::8, ::8]))
            occluded = sample_occlusion_mask(rng, scene, focal_baseline)
            depth[resize_mask(occluded, shape)] = np.nan
        large_holes = cv2.morphologyEx(np.isnan(depth).view(np.uint8), cv2.MORPH_OPEN, np.ones((7, 7), np.uint8))
        occluded |= resize_mask(large_holes, ground_truth.shape)
        occluded_lr = np.isnan(depth) & resize_mask(occluded, shape)
    if rng.random() < 0.7 and scene.min() > 0.3:
        depth = np.round(depth, 3)
    return SimulatedDepth(depth.astype(np.float32), occluded_lr, occluded)


def _blur(image: Array, sigma: float) -> Array:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def _warp(image: Array, dx: Array | float, dy: Array | float = 0, interpolation: int = cv2.INTER_LINEAR) -> Array:
    """Return `image` sampled at (x + dx, y + dy)."""
    y, x = np.indices(image.shape, np.float32)
    return cv2.remap(image, np.add(x, dx), np.add(y, dy), interpolation, borderMode=cv2.BORDER_REFLECT)


def _simulate_time_of_flight(rng: Generator, albedo: Array, scene: DepthImage, shape: tuple[int, int]) -> DepthImage:
    """Sum each pixel's footprint as phasors, which mixes edges and makes dark or distant surfaces noisy."""
    median_depth = float(np.median(scene[::8, ::8]))
    scale_factor = scene.shape[1] / shape[1]
    slope_y, slope_x = (np.minimum(np.abs(slope) * 500, 3) for slope in np.gradient(np.log(scene)))
    amplitude = albedo * (median_depth / scene) ** 2 / np.sqrt(1 + slope_y * slope_y + slope_x * slope_x)
    amplitude /= np.median(amplitude[::8, ::8])
    radians_per_meter = rng.uniform(1, 2.5) / float(scene.max())
    noise_level = sample_log_uniform(rng, 0.0008, 0.007 if scale_factor < 3.4 else 0.013)
    lens_sigma = scale_factor * rng.uniform(0.1, 0.55)
    noise_sigma = rng.choice((0.1, 0.45, 0.7), p=(0.6, 0.25, 0.15))
    phase = scene * radians_per_meter
    real = resize_image(_blur(amplitude * np.cos(phase), lens_sigma), shape, cv2.INTER_AREA)
    imaginary = resize_image(_blur(amplitude * np.sin(phase), lens_sigma), shape, cv2.INTER_AREA)
    depth = np.arctan2(imaginary, real) / radians_per_meter
    noise = _blur(sample_white_noise(rng, shape), noise_sigma)
    deviation = noise_level * np.hypot(real, imaginary) ** -rng.uniform(0.4, 0.9)
    depth *= 1 + deviation * noise / noise.std()
    if rng.random() < 0.4:  # Multipath interference, and an amplitude-dependent bias
        multipath_level = sample_log_uniform(rng, 0.0002, 0.002)
        depth *= 1 + multipath_level * sample_smooth_noise(rng, shape, sample_log_uniform(rng, 6, 50))
        depth *= 1 + rng.normal(0, 0.001) * np.log(resize_image(albedo, shape, cv2.INTER_AREA))

    estimated_deviation = deviation * (1 + 0.2 * sample_white_noise(rng, shape))
    invalid = estimated_deviation > sample_log_uniform(rng, 3, 12) * max(noise_level, 0.002)
    if rng.random() < 0.8:  # The driver's flying pixel filter
        curvature = np.maximum(*(np.abs(cv2.Sobel(depth, -1, *order, ksize=1)) for order in ((2, 0), (0, 2))))
        invalid |= curvature > depth * (sample_log_uniform(rng, 0.02, 0.25) + 6 * noise_level)
    return np.where(invalid | (depth <= 0), np.float32(np.nan), depth)


def _simulate_phone_lidar(rng: Generator, scene: DepthImage, shape: tuple[int, int]) -> DepthImage:
    """Return depth as a phone delivers it: no holes, no white noise, and blurred edges."""
    depth = _blur(resize_image(scene, shape, cv2.INTER_AREA), rng.uniform(0.3, 0.9))
    noise = sample_log_uniform(rng, 0.0003, 0.003) * sample_smooth_noise(rng, shape, rng.uniform(1.5, 6))
    return np.asarray(depth * (1 + noise))


def _simulate_triangulation(rng: Generator, albedo: Array, scene: DepthImage, is_stereo: bool) -> DepthImage:
    """Simulate active stereo or structured light with one of OpenCV's block matchers."""
    quarter_turns = int(rng.choice((0, 2)))
    albedo, scene = (np.ascontiguousarray(np.rot90(image, quarter_turns)) for image in (albedo, scene))
    median_depth = float(np.median(scene[::4, ::4]))
    max_focal_baseline = (_DISPARITY_COUNT - 6) / (float(np.ptp(1 / scene)) + 1e-6)
    focal_baseline = min(median_depth * sample_log_uniform(rng, 10, 75), max_focal_baseline)
    scene = _distort_edges(rng, scene)
    min_disparity = float(np.floor(focal_baseline / scene.max())) - 2 - rng.random()
    true_disparity = focal_baseline / scene - min_disparity
    intensity = np.minimum(albedo * (median_depth / scene) ** rng.uniform(0.5, 2), 1.5)
    occluded = compute_occlusion_mask(scene[:, ::-1], focal_baseline)[:, ::-1]
    if is_stereo:
        matched = _match_stereo_pair(rng, intensity, true_disparity)
    else:
        matched = _match_reference_pattern(rng, intensity * ~occluded, true_disparity)

    disparity = _remove_pixel_locking(rng, matched, true_disparity, is_stereo) + min_disparity
    disparity = disparity + _sample_disparity_noise(rng, scene.shape) * intensity.clip(0.15, 1) ** -rng.uniform(0, 0.4)
    if is_stereo and rng.random() < 0.4:  # Patches of false matches
        noise = sample_smooth_noise(rng, scene.shape, rng.uniform(3, 7)) * intensity.clip(0.1, 1) ** -0.2
        disparity += np.sign(noise) * (np.abs(noise) > rng.uniform(1.9, 2.8)) * (0.4 + 0.3 * np.abs(noise))
    if rng.random() < (0.3 if is_stereo else 0.85):
        subpixel_count = 32 if is_stereo else 8
        disparity = np.rint(disparity * subpixel_count) / subpixel_count

    invalid = (matched <= 0) | (disparity < 1) | (occluded & (rng.random() < 0.6))
    invalid |= _sample_edge_holes(rng, scene, true_disparity)
    depth = np.where(invalid, np.nan, focal_baseline / np.maximum(disparity, 1))
    return np.rot90(depth, -quarter_turns).astype(np.float32)


def _distort_edges(rng: Generator, scene: DepthImage) -> DepthImage:
    if rng.random() < 0.5:  # The dot pattern displaces depth edges.
        amplitude = rng.uniform(0.3, 1.3)
        wavelength = rng.uniform(3, 9)
        dx, dy = (amplitude * sample_smooth_noise(rng, scene.shape, wavelength) for _ in range(2))
        displaced = _warp(scene, dx, dy, cv2.INTER_NEAREST)
        scene = np.where(np.abs(displaced - scene) > 0.03 * scene, displaced, scene)
    if rng.random() < 0.3:  # Foreground fattening
        fattened = cv2.erode(scene, np.ones((2 * rng.integers(1, 4, 2) + 1).tolist(), np.uint8))
        is_affected = sample_smooth_noise(rng, scene.shape, rng.uniform(4, 20)) > rng.uniform(-1, 0.7)
        scene = np.where(is_affected & (fattened < 0.95 * scene), fattened, scene)
    return scene


def _remove_pixel_locking(rng: Generator, matched: Array, true_disparity: Array, is_stereo: bool) -> Array:
    """Give each match the subpixel disparity of the surface that it selected, since OpenCV's favors integers."""
    disparity = _blur(matched, 0.7) if matched.min() > 0 else matched
    smoothed = true_disparity
    if rng.random() < 0.6:  # A matching window smooths steps of less than a pixel.
        smoothed = cv2.bilateralFilter(smoothed, 0, sample_log_uniform(rng, 0.3, 2), sample_log_uniform(rng, 0.6, 3))
    tolerance = rng.uniform(0.5, 0.9) if is_stereo else 0.9
    window = np.ones((9, 9), np.uint8)
    for surface in (cv2.erode(true_disparity, window), cv2.dilate(true_disparity, window), smoothed):
        disparity = np.where(np.abs(matched - surface) < tolerance, surface, disparity)
    return disparity


def _sample_edge_holes(rng: Generator, scene: DepthImage, true_disparity: Array) -> Array:
    holes = np.zeros(scene.shape, bool)
    if rng.random() < 0.3:  # Irregular holes on both sides of depth edges
        is_edge = cv2.morphologyEx(true_disparity, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 1
        noise = sample_smooth_noise(rng, scene.shape, rng.uniform(3, 8))
        holes |= _blur(is_edge.astype(np.float32), 2) * (1 + 0.6 * noise) > rng.uniform(0.1, 0.4)
    if rng.random() < 0.3:  # An object's boundary is at a grazing angle, and reflects no dots.
        window = np.ones((2 * rng.integers(1, 5, 2) + 1).tolist(), np.uint8)
        is_edge = np.abs(cv2.Laplacian(scene, -1)) > 0.04 * scene
        boundary = (cv2.dilate(is_edge.view(np.uint8), window) > 0) & (cv2.dilate(scene, window) > 1.04 * scene)
        holes |= boundary & (sample_smooth_noise(rng, scene.shape, rng.uniform(4, 20)) > rng.uniform(-1, 0.5))
    return holes


def _sample_disparity_noise(rng: Generator, shape: tuple[int, ...]) -> Array:
    level = sample_log_uniform(rng, 0.025, 0.12)
    if rng.random() < 0.3:  # A camera that filters its depth has low-frequency noise only.
        wavelength = sample_log_uniform(rng, 10, 40)
        octaves = sum(sample_smooth_noise(rng, shape, wavelength / 2**octave) * 0.55**octave for octave in range(3))
        return np.asarray(level * rng.uniform(0.7, 2) * octaves)
    noise = sample_smooth_noise(rng, shape, sample_log_uniform(rng, 1, 7)) * rng.uniform(0.5, 1)
    if rng.random() < 0.65:
        noise += sample_smooth_noise(rng, shape, sample_log_uniform(rng, 5, 35)) * sample_log_uniform(rng, 0.25, 1.6)
    if rng.random() < 0.25:  # The vertical bands of a Kinect v1
        noise += resize_nearest(sample_white_noise(rng, (1, int(rng.integers(3, 12)))), shape) * rng.uniform(0.1, 0.5)
    return level * noise


def _sample_dot_pattern(rng: Generator, shape: tuple[int, ...], density: float, sigma: float) -> Array:
    dots = _blur((rng.random(shape, np.float32) < density).astype(np.float32), sigma)
    return dots / (dots.std() + 1e-6)


def _pad_left(image: Array) -> Array:
    """Pad `image` so that the second view contains every match."""
    return cv2.copyMakeBorder(image, 0, 0, _DISPARITY_COUNT, 0, cv2.BORDER_REPLICATE)


def _compute_disparity(matcher: cv2.StereoMatcher, left: Array, right: Array) -> Array:
    """Match two images that `_pad_left` padded, and return the disparity without that padding."""
    margin = _DISPARITY_COUNT + 8
    views = (cv2.convertScaleAbs(view) for view in (left, right))
    disparity = matcher.compute(*(cv2.copyMakeBorder(view, 8, 8, margin, 8, cv2.BORDER_REFLECT) for view in views))
    return disparity[8:-8, margin + _DISPARITY_COUNT : -8].astype(np.float32) / 16


def _match_stereo_pair(rng: Generator, intensity: Array, disparity: Array) -> Array:
    intensity = _pad_left(intensity)
    disparity = _pad_left(disparity)
    dots = _sample_dot_pattern(rng, intensity.shape, sample_log_uniform(rng, 0.03, 0.2), rng.uniform(0.5, 1))
    left = intensity * (rng.uniform(30, 110) + rng.uniform(15, 45) * dots)
    columns = torch.from_numpy(np.rint(np.arange(disparity.shape[1]) - disparity).clip(0).astype(np.int64))
    splatted = torch.zeros(disparity.shape).scatter_reduce_(1, columns, torch.from_numpy(disparity), "amax").numpy()
    right_disparity = cv2.morphologyEx(splatted, cv2.MORPH_CLOSE, np.ones((1, 3), np.uint8))
    right = np.where(right_disparity > 0, _warp(left, right_disparity), left[::-1])
    noise_level = sample_log_uniform(rng, 1.2, 9)
    block_size = int(rng.choice((3, 5, 7), p=(0.25, 0.45, 0.3)))
    matcher = cv2.StereoSGBM.create(
        numDisparities=_DISPARITY_COUNT,
        blockSize=block_size,
        P1=int(block_size**2 * sample_log_uniform(rng, 2, 10)),
        P2=int(block_size**2 * sample_log_uniform(rng, 16, 64)),
        disp12MaxDiff=1,
        uniquenessRatio=int(sample_log_uniform(rng, 2, 20)),
        speckleWindowSize=int(rng.choice((0, 20, 60))),
        speckleRange=1,
        mode=cv2.STEREO_SGBM_MODE_SGBM_3WAY,
    )
    views = (view + noise_level * sample_white_noise(rng, view.shape) for view in (left, right))
    return _compute_disparity(matcher, *views)


def _match_reference_pattern(rng: Generator, intensity: Array, disparity: Array) -> Array:
    intensity = _pad_left(intensity)
    dots = _sample_dot_pattern(rng, intensity.shape, sample_log_uniform(rng, 0.1, 0.35), rng.uniform(0.4, 0.8))
    pattern = 20 + 40 * dots
    noise = sample_log_uniform(rng, 0.7, 5) * sample_white_noise(rng, intensity.shape)
    image = intensity * _warp(pattern, -_pad_left(disparity)) + noise
    image *= float(pattern.mean()) / (_blur(image, 3) + 3)  # The camera normalizes brightness before matching.
    matcher = cv2.StereoBM.create(_DISPARITY_COUNT, int(rng.choice((7, 9, 11))))
    matcher.setUniquenessRatio(int(sample_log_uniform(rng, 8, 70)))
    matcher.setSpeckleWindowSize(int(rng.integers(20, 80)))
    matcher.setSpeckleRange(16)
    return _compute_disparity(matcher, image, pattern)
