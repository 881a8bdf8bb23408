"""Random distributions that the scene generators and the camera models share."""

import math

import cv2
import numpy as np
from numpy.random import Generator

from hcgnet_ros.utils.types import Array


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    """Return a value whose logarithm is uniform between those of `low` and `high`."""
    return low * math.pow(high / low, rng.random())


def sample_white_noise(rng: Generator, shape: tuple[int, ...]) -> Array:
    """Return independent standard normal float32 values."""
    return rng.standard_normal(shape, dtype=np.float32)


def sample_smooth_noise(rng: Generator, shape: tuple[int, ...], wavelength: float) -> Array:
    """Return (H, W) noise with a standard deviation near 1 and a correlation length of `wavelength` pixels."""
    coarse = sample_white_noise(rng, tuple(round(size / wavelength) + 2 for size in shape[:2]))
    return cv2.resize(coarse, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)
