"""Calibration directories: intrinsics in the format of ROS's `camera_calibration`, and extrinsics."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from hcgnet_ros.geometry.camera import Camera, Rig, Transform
from hcgnet_ros.utils.errors import InputError

log = logging.getLogger(__name__)

_SCALE_FACTOR_FILE = "ratio.yaml"
_FILE_STEMS = ("color", "depth", "depth_to_color")


class _OpenCvLoader(yaml.SafeLoader):
    """Also loads the matrices that `cv2.FileStorage` writes."""

    def construct_matrix(self, node: Any) -> Any:
        return self.construct_mapping(node, deep=True)


_OpenCvLoader.add_constructor("tag:yaml.org,2002:opencv-matrix", _OpenCvLoader.construct_matrix)


@contextmanager
def _open_yaml(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a file's mapping. Errors in loading or using it become an InputError that names the file."""
    try:
        entries = yaml.load(path.read_bytes().replace(b"%YAML:1.0", b"", 1), _OpenCvLoader)
        yield entries if isinstance(entries, dict) else {}
    except KeyError as error:
        raise InputError(f"{path} has no entry {error}") from error
    except (yaml.YAMLError, OSError, TypeError, ValueError) as error:
        raise InputError(f"{path} cannot be used: {error}") from error


def _parse_numbers(entry: Any) -> tuple[float, ...]:
    """Parse a list, or a matrix that has its list under `data`."""
    values = entry["data"] if isinstance(entry, dict) else entry
    if not isinstance(values, list):
        raise ValueError(f"expected a list of numbers, got {values!r}")
    return tuple(map(float, values))


def _read_camera(path: Path) -> Camera:
    with _open_yaml(path) as entries:
        matrix = _parse_numbers(entries["camera_matrix"])
        distortion = _parse_numbers(entries["distortion_coefficients"])
        width, height = int(entries["image_width"]), int(entries["image_height"])
        camera = Camera.from_ros(width, height, matrix, distortion, entries.get("distortion_model") or "")
    if warning := camera.get_principal_point_warning():
        log.warning("%s: %s", path, warning)
    return camera


def _read_transform(path: Path) -> Transform:
    with _open_yaml(path) as entries:
        return Transform(_parse_numbers(entries["translation"]), _parse_numbers(entries["rotation"]))


def list_calibration_files(directory: Path) -> list[Path]:
    """Return the YAML files in `directory`, sorted."""
    if not directory.is_dir():
        raise InputError(f"calibration {directory} is not a directory")
    return sorted(path for path in directory.glob("[!.]*") if path.suffix.lower() in (".yaml", ".yml"))


def read_calibration(directory: Path) -> tuple[Camera, Camera | None, Transform | None]:
    """Return the color intrinsics and, where their files exist, the depth intrinsics and the extrinsics."""
    paths: dict[str, Path] = {}
    for path in list_calibration_files(directory):
        stem = path.stem.lower()
        if stem in _FILE_STEMS and paths.setdefault(stem, path) != path:
            raise InputError(f"{paths[stem]} and {path} both exist; remove one")
        if stem not in _FILE_STEMS and path.name != _SCALE_FACTOR_FILE:
            log.warning("%s is ignored: a calibration is %s", path, ", ".join(f"{name}.yaml" for name in _FILE_STEMS))
    return (
        _read_camera(paths.get("color", directory / "color.yaml")),
        _read_camera(paths["depth"]) if "depth" in paths else None,
        _read_transform(paths["depth_to_color"]) if "depth_to_color" in paths else None,
    )


def read_rig(directory: Path) -> Rig:
    """Read a complete calibration. `color.yaml` alone means that the depth is registered to the color."""
    color, depth, transform = read_calibration(directory)
    if depth and transform:
        return Rig(color, depth, transform)
    if depth or transform:
        raise InputError(f"{directory / ('depth_to_color.yaml' if depth else 'depth.yaml')} is missing")
    return Rig(color, color)


def write_camera(path: Path, camera: Camera) -> None:
    """Write intrinsics in the format of ROS's `camera_calibration`."""
    matrices = {
        "camera_matrix": camera.matrix.tolist(),
        "distortion_coefficients": [list(camera.distortion or (0.0,) * 5)],
        "rectification_matrix": [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]],
        "projection_matrix": [[*row, 0.0] for row in camera.matrix.tolist()],
    }
    entries: dict[str, object] = {
        "image_width": camera.width,
        "image_height": camera.height,
        "camera_name": path.stem,
        "distortion_model": camera.model,
    }
    for name, rows in matrices.items():
        entries[name] = {"rows": len(rows), "cols": len(rows[0]), "data": [value for row in rows for value in row]}
    path.write_text(yaml.safe_dump(entries, default_flow_style=None, sort_keys=False))


def write_rig(directory: Path, rig: Rig) -> None:
    """Write the three calibration files into an existing directory."""
    write_camera(directory / "color.yaml", rig.color)
    write_camera(directory / "depth.yaml", rig.depth)
    entries = {"rotation": list(rig.depth_to_color.rotation), "translation": list(rig.depth_to_color.translation)}
    (directory / "depth_to_color.yaml").write_text(yaml.safe_dump(entries, default_flow_style=None))


def read_scale_factor(directory: Path) -> float | None:
    """Return the scale factor of the camera that recorded a dataset, or None if the dataset's depth is ground truth."""
    path = directory / _SCALE_FACTOR_FILE
    if not path.is_file():
        return None
    with _open_yaml(path) as entries:
        scale_factor = float(entries["ratio"])
        if not 0 < scale_factor < math.inf:
            raise ValueError(f"its ratio must be above 0, not {scale_factor}")
        return scale_factor


def write_scale_factor(directory: Path, scale_factor: float) -> None:
    """Mark a dataset's depth as a camera's own, recorded at `scale_factor`."""
    (directory / _SCALE_FACTOR_FILE).write_text(yaml.safe_dump({"ratio": round(scale_factor, 2)}))
