"""Restores the low relief that the network removed together with the noise.

The residual between the input and the output should be noise. Where its band-pass is several times its own local
spread, the sensor measured a real feature, and the residual is added back. A feature that also shows in the color
image needs less evidence. The color only lowers the threshold, so it cannot emboss a flat surface.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hcgnet_ros.utils.image_ops import blur_binomial, max_filter, min_filter, resize_nearest
from hcgnet_ros.utils.units import INLIER_TOLERANCE

_MAX_RESIDUAL = 0.05  # Relative depth. A larger difference is another surface, not relief.
# The significance, in standard deviations, at which restoration begins: without color contrast, and at full contrast
_NO_CONTRAST_THRESHOLD = 7.0
_CONTRAST_THRESHOLD = 2.5
_WIDE_BAND_GAIN = 1.1  # The band-pass cancels a part of a wide feature.
_FULL_CONTRAST = 80.0  # Gray levels, summed over the channels
_MAX_MAGNITUDE = 6.0  # Times the local mean. Larger ones are clipped, so that a feature does not count as noise.
_MISMATCH_FRACTION_UNIT = 0.0008  # At this fraction of gross errors in the image, the thresholds are doubled.
_MIN_SPREAD = 2e-5
_BLOCK_SIZE = 16  # Depth pixels across a pixel of the coarsest pyramid level


def restore_relief(output: Tensor, confidence: Tensor, color: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
    """Add the significant part of the residual to `output`, and lower the confidence near the threshold.

    Args:
        output: The upsampled depth, (batch, 1, H, W).
        confidence: Its confidence.
        color: RGB (batch, 3, H, W), from 0 to 255.
        depth: The input depth of the same view, (batch, 1, h, w).

    Returns:
        The new output and confidence.
    """
    rows, columns = depth.shape[2:]
    margins = (0, -columns % _BLOCK_SIZE, 0, -rows % _BLOCK_SIZE)
    predicted = F.pad(resize_nearest(output, (rows, columns)), margins, value=math.nan)
    ratio = F.pad(depth, margins).div_(predicted).nan_to_num_(0, 0, 0).relu_()
    residual = ratio - 1
    valid = (_MAX_RESIDUAL - residual.abs()).mul_(1e9).clamp_(0, 1)
    residual = residual * valid

    # The decision is made at half the resolution of `depth`.
    weight = _sum_blocks(valid)
    magnitude = _compute_bands(_sum_blocks(residual), weight).abs_()
    narrow, wide = (magnitude / _estimate_spread(magnitude, weight)).split(1, 1)
    significance = narrow.maximum(_WIDE_BAND_GAIN * wide)
    mismatch_fraction = _compute_mismatch_fraction(ratio.sign_().sub_(valid), predicted)
    significance.div_(1 + (mismatch_fraction / _MISMATCH_FRACTION_UNIT).square())
    contrast = _compute_contrast(color, (rows, columns))
    threshold = contrast.mul_(_CONTRAST_THRESHOLD - _NO_CONTRAST_THRESHOLD).add_(_NO_CONTRAST_THRESHOLD)
    margin = max_filter(significance.sub_(threshold), 1).clamp_(-1, 1)

    restored = (residual * F.interpolate(margin.relu(), scale_factor=2))[..., :rows, :columns]
    gain = F.interpolate(blur_binomial(restored).div_(16).add_(1), output.shape[2:], mode="bilinear")
    # A wrong decision makes an outlier only if the feature is high.
    risk = max_filter(magnitude[:, :1], 1).div_(INLIER_TOLERANCE).clamp_(max=1).pow_(1.5)
    certainty = (margin.abs() - 1).mul_(risk).mul_(0.5).add_(1)
    certainty = certainty[..., : (rows + 1) // 2, : (columns + 1) // 2]
    return output * gain, confidence * resize_nearest(certainty, output.shape[2:])


def _sum_blocks(image: Tensor, level_count: int = 1) -> Tensor:
    """Return the sums of square blocks of side 2**`level_count`."""
    for _ in range(level_count):
        image = image[..., ::2, :] + image[..., 1::2, :]
        image = image[..., ::2] + image[..., 1::2]
    return image


def _compute_bands(total: Tensor, weight: Tensor) -> Tensor:
    """Return two band-passes of `total / weight`, as channels. They favor features 2 and 4 of these pixels wide."""
    moments = torch.cat([total, weight], 1)
    means = []
    for level in range(4):
        moments = _sum_blocks(moments) if level else moments
        blurred_total, blurred_weight = blur_binomial(moments).split(1, 1)
        # At the two fine levels an invalid pixel counts as zero, so that few pixels make little evidence.
        mean = blurred_total / (blurred_weight.clamp(min=1) if level > 1 else 64 * 4**level)
        means.append(F.interpolate(mean, scale_factor=2**level) if level else mean)
    return torch.cat([means[0] - means[2], means[1] - means[3]], 1)


def _estimate_spread(magnitude: Tensor, weight: Tensor) -> Tensor:
    """Return the standard deviation of each band-pass within about 64 depth pixels, given its `magnitude`."""
    magnitude = magnitude[..., ::2, ::2]
    weight = weight[..., ::2, ::2]

    def sum_locally(image: Tensor) -> Tensor:
        return blur_binomial(blur_binomial(_sum_blocks(image, 2)))

    total_weight = sum_locally(weight).clamp_(min=1)
    mean = F.interpolate(sum_locally(magnitude * weight) / total_weight, scale_factor=4)
    mean = sum_locally(magnitude.minimum(_MAX_MAGNITUDE * mean) * weight) / total_weight
    return F.interpolate(1.3 * mean + _MIN_SPREAD, scale_factor=8)


def _compute_mismatch_fraction(is_outlier: Tensor, predicted: Tensor) -> Tensor:
    """Return the fraction of each image's pixels that are outliers on a smooth surface.

    A stereo matcher that makes such gross errors also makes small ones, which look like relief. Outliers at the
    depth edges and holes of `predicted` do not count, because every camera has those.
    """
    coarse = predicted[..., 2::4, 2::4]
    is_smooth = max_filter(coarse, 1) < (1 + _MAX_RESIDUAL) * min_filter(coarse, 1)
    return (_sum_blocks(is_outlier, 2) * is_smooth).sum((2, 3), keepdim=True) / is_outlier[0].numel()


def _compute_contrast(color: Tensor, depth_shape: tuple[int, int]) -> Tensor:
    """Return how much each spot differs from the color around it, from 0 to 1, at half the padded `depth_shape`."""
    rows, columns = ((size + 1) // 2 for size in depth_shape)
    margins = (0, -columns % (_BLOCK_SIZE // 2), 0, -rows % (_BLOCK_SIZE // 2))
    spots = _sum_blocks(F.pad(resize_nearest(color, (rows, columns)).float(), margins, "replicate")) / 4
    coarse = F.avg_pool2d(F.pad(_sum_blocks(spots, 2) / 16, (1, 1, 1, 1), "replicate"), 3, 1)
    contrast = (spots - F.interpolate(coarse, scale_factor=4)).abs_().sum(1, keepdim=True)
    return F.interpolate(contrast.div_(_FULL_CONTRAST).clamp_(max=1), scale_factor=2)
