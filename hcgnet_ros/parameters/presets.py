"""Camera presets: each driver's topics, frames and parameters, from config/cameras."""

import posixpath
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from hcgnet_ros.utils.errors import InputError

CONFIG_DIRECTORY = Path(__file__).parent.parent / "config"
TOPIC_OPTIONS = ("color_topic", "depth_topic", "color_info_topic", "depth_info_topic")
# Unsynchronized streams are up to half a frame period apart. This covers 15 Hz.
FREE_RUNNING_SYNC_TOLERANCE_S = 0.035


@dataclass(frozen=True)
class Preset:
    """The defaults for one camera driver. Topics are relative to the node's namespace."""

    color_topic: str = "color/image"
    depth_topic: str = "depth/image"
    color_frame: str = "color_optical_frame"  # Frames serve RViz and the sample player. The node reads message headers.
    depth_frame: str = "depth_optical_frame"
    parameters: dict[str, Any] = field(default_factory=dict)
    color_info_topic: str = ""  # Empty means the image's sibling `camera_info`.
    depth_info_topic: str = ""

    @property
    def topics(self) -> dict[str, str]:
        """The driver's topic for each input topic of the node."""
        return {
            "color/image": self.color_topic,
            "color/camera_info": self.color_info_topic or get_camera_info_topic(self.color_topic),
            "depth/image": self.depth_topic,
            "depth/camera_info": self.depth_info_topic or get_camera_info_topic(self.depth_topic),
        }

    def get_candidate_topics(self, stream: str) -> list[str]:
        """Return the image topic of the stream `color` or `depth`, followed by its fallback if it has one."""
        candidates = getattr(self, f"{stream}_topic"), self.parameters.get(f"other_{stream}_topic")
        return [topic for topic in candidates if topic]

    def apply_overrides(self, overrides: Mapping[str, Any]) -> "Preset":
        """Return a copy with the user's topics and frames. An image topic resets its fallback and CameraInfo."""
        parameters = dict(self.parameters)
        values = dict(overrides)
        for stream in ("color", "depth"):
            if f"{stream}_topic" in overrides:
                parameters.pop(f"other_{stream}_topic", None)
                values.setdefault(f"{stream}_info_topic", "")
        return replace(self, **values, parameters=parameters)

    def find_namespaces(self, topics: Collection[str]) -> list[str]:
        """Return the namespaces in which the absolute `topics` include both images. The root namespace is ""."""

        def find_stream_namespaces(stream: str) -> set[str]:
            suffixes = [f"/{candidate}" for candidate in self.get_candidate_topics(stream)]
            return {topic.removesuffix(suffix) for topic in topics for suffix in suffixes if topic.endswith(suffix)}

        return sorted(find_stream_namespaces("color") & find_stream_namespaces("depth"))


def get_camera_info_topic(image_topic: str) -> str:
    """Return the CameraInfo topic that image_transport associates with `image_topic`."""
    return posixpath.join(posixpath.dirname(image_topic), "camera_info")


def list_presets() -> list[str]:
    """Return the names of all presets, sorted."""
    return sorted(path.stem for path in (CONFIG_DIRECTORY / "cameras").glob("*.yaml"))


def load_preset(name: str) -> Preset:
    """Read a preset. Raise InputError if `name` is unknown."""
    if name not in list_presets():
        raise InputError(f"camera '{name}' is unknown; the presets are {', '.join(list_presets())}")
    return Preset(**yaml.safe_load((CONFIG_DIRECTORY / "cameras" / f"{name}.yaml").read_bytes()))
