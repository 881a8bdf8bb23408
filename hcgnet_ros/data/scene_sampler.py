"""Square training scenes, drawn from data sets and from the scene generators."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

from hcgnet_ros.data.random_utils import sample_log_uniform
from hcgnet_ros.data.statistical_camera import resample_depth
from hcgnet_ros.data.synthetic_clutter import generate_clutter
from hcgnet_ros.data.synthetic_rooms import generate_room
from hcgnet_ros.utils.types import DepthImage, RgbImage

Scene = tuple[RgbImage, DepthImage]  # Color and ground truth of one size
SceneGenerator = Callable[[Generator, Sequence[RgbImage], int], Scene]

SCENE_SIZE = 256
_SYNTHETIC_SCENE_SIZE = 288
_POOL_SIZE = 400


class SyntheticScenePool:
    """The latest synthetic scenes. Generating a scene costs more than training on it, so each is reused."""

    def __init__(
        self, rng: Generator, textures: Sequence[RgbImage], generate: SceneGenerator = generate_clutter
    ) -> None:
        self._rng = rng
        self._textures = textures
        self._generate = generate
        self.scenes: deque[Scene] = deque(maxlen=_POOL_SIZE)

    def refresh(self, probability: float) -> None:
        """Add a scene: always until the pool is full, and then with `probability`."""
        if len(self.scenes) < _POOL_SIZE or self._rng.random() < probability:
            self.scenes.append(self._generate(self._rng, self._textures, _SYNTHETIC_SCENE_SIZE))


class SceneSampler:
    """Draws augmented scenes of SCENE_SIZE x SCENE_SIZE pixels."""

    def __init__(
        self,
        rng: Generator,
        datasets: Sequence[Sequence[Scene]],
        textures: Sequence[RgbImage],
        synthetic_fraction: float,
    ) -> None:
        """Weight each data set by its density of depth edges. Without any, all scenes are synthetic."""
        self._rng = rng
        self._datasets = datasets
        self._synthetic_fraction = synthetic_fraction if datasets else 1
        generators = (generate_clutter, partial(generate_clutter, object_count_range=(4, 40)), generate_room)
        self._synthetic = [SyntheticScenePool(rng, textures, generator) for generator in generators]
        weights = np.array(
            [np.mean([count_depth_edges(depth) / depth.size for _, depth in scenes]) + 1e-5 for scenes in datasets]
        )
        self._probabilities = weights / weights.sum()

    def sample_scene(self, for_physical_model: bool) -> Scene:
        """Return color and true depth. A physical camera model gets less dense clutter, which it cannot resolve."""
        rng = self._rng
        is_real = rng.random() >= self._synthetic_fraction
        if is_real:
            scenes = self._datasets[rng.choice(len(self._datasets), p=self._probabilities)]
        else:
            synthetic = self._synthetic[
                rng.choice(3, p=(0.07, 0.28, 0.65) if for_physical_model else (0.67, 0.03, 0.3))
            ]
            synthetic.refresh(0.5)
            scenes = synthetic.scenes
        zoom = sample_log_uniform(rng, 0.7, 1.8) if is_real and rng.random() < 0.5 else 1
        scene = scenes[int(rng.integers(len(scenes)))]
        color, depth = sample_patch(rng, [scene] * 3, round(SCENE_SIZE * zoom), count_depth_edges)
        if len(depth) != SCENE_SIZE:
            interpolation = cv2.INTER_AREA if len(depth) > SCENE_SIZE else cv2.INTER_CUBIC
            color = cv2.resize(color, (SCENE_SIZE, SCENE_SIZE), interpolation=interpolation)
            depth = resample_depth(depth, (SCENE_SIZE, SCENE_SIZE))
        if is_real:  # An offset in inverse depth changes the depth range and keeps planes planar.
            depth = 1 / (1 / depth + np.float32(rng.uniform(-0.5, 0.4) * np.fmin.reduce(1 / depth, None)))
        return apply_random_rot90_flip(rng, (color, depth))


def sample_patch(rng: Generator, scenes: Sequence[Scene], size: int, score: Callable[[DepthImage], float]) -> Scene:
    """Crop a random square of at most `size` pixels from each of `scenes`, and return the one of highest `score`."""
    patches = []
    for color, depth in scenes:
        patch_size = min(size, *depth.shape)
        top, left = (rng.integers(length - patch_size + 1) for length in depth.shape)
        region = np.s_[top : top + patch_size, left : left + patch_size]
        patches.append((color[region], depth[region]))
    return max(patches, key=lambda patch: score(patch[1]))


def apply_random_rot90_flip(rng: Generator, scene: Scene) -> Scene:
    """Apply one of the eight rotations and reflections of a square."""
    quarter_turns = int(rng.integers(4))
    row_step = rng.choice((1, -1))
    color, depth = (np.ascontiguousarray(np.rot90(image, quarter_turns)[::row_step]) for image in scene)
    return color, depth


def count_depth_edges(depth: DepthImage) -> int:
    """Count the depth steps of over 4 % between every fourth row and column."""
    log_depth = np.log(depth[::4, ::4])
    return sum(int((np.abs(np.diff(log_depth, axis=axis)) > 0.04).sum()) for axis in (0, 1))
