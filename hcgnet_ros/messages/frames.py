"""One frame as messages: decodes the inputs, calls the pipeline, and encodes its outputs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hcgnet_ros.filters import obstacle_cloud
from hcgnet_ros.geometry.camera import Camera, Rig, Transform, convert_to_z_depth
from hcgnet_ros.geometry.rectification import ColorImage
from hcgnet_ros.messages import camera_info
from hcgnet_ros.messages.fields import (
    Message,
    MessageFields,
    encode_camera_info,
    encode_cloud,
    encode_header,
    encode_image,
    get_stamp_ns,
)
from hcgnet_ros.messages.images import decode_color, decode_depth
from hcgnet_ros.messages.topics import OBSTACLES_TOPIC, normalize_frame_id, split_transport
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.pipeline.outputs import FrameOutputs, Output
from hcgnet_ros.pipeline.pipeline import Pipeline
from hcgnet_ros.utils.errors import InputError
from hcgnet_ros.utils.types import DepthImage
from hcgnet_ros.utils.units import check_depth_in_meters

_SAME_INTRINSICS_TOLERANCE_PX = 0.6


class CameraMessages(NamedTuple):
    """An image with its CameraInfo.

    Attributes:
        intrinsics_override: From the `calibration` parameter. If it is set, `info` may be None.
        warn: Logs a warning once.
    """

    image: Message
    info: Message
    image_topic: str
    info_topic: str
    intrinsics_override: Camera | None
    warn: Callable[[str], None]

    @property
    def frame_id(self) -> str:
        """The image's frame id, or else the CameraInfo's."""
        return normalize_frame_id(self.image.header.frame_id or (self.info.header.frame_id if self.info else ""))

    @property
    def name_words(self) -> list[str]:
        """The words of the topic's last name. Raw and rectified images share a CameraInfo, and differ only in this."""
        return split_transport(self.image_topic)[0].rpartition("/")[2].split("_")

    @property
    def rectification_rotation(self) -> Transform:
        """The CameraInfo's R."""
        return Transform() if self.intrinsics_override else camera_info.get_rectification_rotation(self.info)

    @property
    def is_monocular_model(self) -> bool:
        """Whether P equals K and R is the identity, so that rectification only removes distortion."""
        return bool(self.intrinsics_override) or (
            self.rectification_rotation == Transform() and not camera_info.has_distinct_projection(self.info)
        )

    def is_rectified_color(self) -> bool:
        """Return whether P describes this color image."""
        # realsense-ros before 4.57.4 publishes a D405's distorted color as `image_rect_raw`.
        return "rect" in self.name_words and not ("raw" in self.name_words and self.is_monocular_model)

    def is_rectified_depth(self) -> bool:
        """Return whether P describes this depth image. Stereo matching works on rectified images, whatever the name."""
        if "rect" in self.name_words:
            return True
        if self.rectification_rotation == Transform():
            return False
        has_raw_model = camera_info.has_distortion(self.info) or camera_info.has_distinct_projection(self.info)
        return not ("raw" in self.name_words and has_raw_model)

    def decode_intrinsics(self, shape: tuple[int, ...], is_rectified: bool) -> Camera:
        """Return the intrinsics for the decoded image's `shape`. Errors and warnings name their source."""
        source = f"calibration, for {self.image_topic}" if self.intrinsics_override else self.info_topic
        try:
            if self.intrinsics_override:
                return self.intrinsics_override.rescale_to_image(shape)
            return camera_info.decode_camera(
                self.info, shape, is_rectified, lambda warning: self.warn(f"{source}: {warning}")
            )
        except InputError as error:
            raise InputError(f"{source}: {error}") from error

    def compute_clouds(self, topics: Collection[str], settings: Settings) -> dict[str, MessageFields]:
        """Return the message for each of `topics`, which are among DEPTH_CLOUD_TOPICS. The image must be depth."""
        depth = decode_depth(self.image, settings.depth_unit, keep_too_far=True)
        if not settings.depth_unit:
            check_depth_in_meters(depth)
        camera = self.decode_intrinsics(depth.shape, self.is_rectified_depth())
        depth = convert_to_z_depth(depth, camera, settings.depth_measures)
        header = encode_header(get_stamp_ns(self.image), self.frame_id)
        messages = {}
        for topic in topics:
            compute_points = (
                obstacle_cloud.compute_obstacle_points
                if topic == OBSTACLES_TOPIC
                else obstacle_cloud.compute_clearing_points
            )
            points = compute_points(depth, camera, settings.obstacle_voxel, settings.min_depth, settings.max_depth)
            messages[topic] = {"header": header, **encode_cloud(points[None], dense=True)}
        return messages


@dataclass(frozen=True)
class RgbdMessages:
    """A synchronized color and depth image, not yet decoded.

    Attributes:
        depth_to_color: The transform between the two frames, or the error that decoding raises in its place.
        is_transform_overridden: The user gave the transform. It then relates the images as they arrive.
        stamp_ns: The outputs' stamp.
        arrival_ns: The arrival time of the later image.
    """

    color: CameraMessages
    depth: CameraMessages
    depth_to_color: Transform | InputError
    is_transform_overridden: bool
    stamp_ns: int
    arrival_ns: int

    def decode_images(self, depth_unit: float = 0) -> tuple[ColorImage, DepthImage, Rig]:
        """Return the two images and their calibration. `depth_unit` is as for `decode_depth`."""
        if isinstance(self.depth_to_color, InputError):
            raise self.depth_to_color
        color = decode_color(self.color.image)
        depth = decode_depth(self.depth.image, depth_unit)
        is_color_rectified, is_depth_rectified = self._decide_rectification(color.shape, depth.shape)
        transform = self.depth_to_color
        if not self.is_transform_overridden:
            transform = self._apply_stereo_geometry(transform, is_color_rectified, is_depth_rectified)
        color_camera = self.color.decode_intrinsics(color.shape, is_color_rectified)
        depth_camera = self.depth.decode_intrinsics(depth.shape, is_depth_rectified)
        return color, depth, Rig(color_camera, depth_camera, transform)

    def compute_messages(self, pipeline: Pipeline, topics: Collection[str]) -> dict[str, MessageFields]:
        """Process the frame, and return the message for each of `topics`, which are among FRAME_TOPICS."""
        settings = pipeline.settings
        color, depth, rig = self.decode_images(settings.depth_unit)
        outputs = pipeline.process_frame(color, depth, rig, select_outputs(topics, settings), self.stamp_ns)
        return encode_outputs(outputs, topics, encode_header(self.stamp_ns, self.color.frame_id), settings)

    def _decide_rectification(self, color_shape: tuple[int, ...], depth_shape: tuple[int, ...]) -> tuple[bool, bool]:
        """Return whether color and depth are rectified. Names may mislead if the two images are of one camera."""
        color, depth = self.color, self.depth
        by_name = color.is_rectified_color(), depth.is_rectified_depth()
        if by_name[0] == by_name[1] or self.depth_to_color != Transform():
            return by_name
        color_camera = color.decode_intrinsics(color_shape, is_rectified=False).resize(depth_shape[1], depth_shape[0])
        depth_camera = depth.decode_intrinsics(depth_shape, is_rectified=False)
        if not color_camera.has_same_pixels(depth_camera, _SAME_INTRINSICS_TOLERANCE_PX):
            return by_name
        if not (color.is_monocular_model and depth.is_monocular_model):
            # Depth that is named neither raw nor rectified was computed in the rectified color image.
            return by_name[0], by_name[1] or "raw" not in depth.name_words
        if color.info_topic == depth.info_topic:  # A driver with one CameraInfo for all images means the difference.
            return by_name
        if depth_camera.distortion and not depth.intrinsics_override:
            topics = f"{color.image_topic} and {depth.image_topic}"
            color.warn(f"{topics} have one frame id and equal intrinsics, so both are taken as unrectified")
        return False, False

    def _apply_stereo_geometry(
        self, transform: Transform, is_color_rectified: bool, is_depth_rectified: bool
    ) -> Transform:
        """Extend the transform between two frames by R and P's Tx, to one between the cameras of the two images.

        As in image_geometry, a frame id denotes the rectified camera, so R applies to raw images.
        """
        color, depth = self.color, self.depth
        # Between different frames, TF already includes the baseline.
        if color.frame_id == depth.frame_id and not (color.intrinsics_override or depth.intrinsics_override):
            depth_translation = camera_info.get_stereo_translation(depth.info)
            color_translation = camera_info.get_stereo_translation(color.info)
            # ROS defines Tx = -fx * baseline. depthai-ros writes a positive baseline in mm there, for aligned depth.
            baseline = color_translation - np.where(depth_translation > 0, color_translation, depth_translation)
            if baseline.any():
                transform = Transform(tuple(baseline.tolist())) @ transform
        depth_rotation = Transform() if is_depth_rectified else depth.rectification_rotation
        color_rotation = Transform() if is_color_rectified else color.rectification_rotation
        if depth_rotation == color_rotation and Transform() in (transform, depth_rotation):
            return transform  # Exactly, so that registered depth is not resampled.
        return color_rotation.inverse() @ transform @ depth_rotation


def select_outputs(topics: Collection[str], settings: Settings) -> Output:
    """Return the pipeline outputs that `topics` need. CameraInfo needs none."""
    outputs_by_topic = {
        "depth/image_rect": Output.DEPTH if settings.depth_encoding == "32FC1" else Output.DEPTH_MM,
        "color/image_rect": Output.COLOR,
        "confidence": Output.CONFIDENCE_UINT8,
        "mask": Output.MASK,
        "points": Output.CLOUD,
        "preview": Output.PREVIEW,
    }
    outputs = Output(0)
    for topic in topics:
        outputs |= outputs_by_topic.get(topic, Output(0))
    return outputs


def encode_outputs(
    outputs: FrameOutputs, topics: Collection[str], header: MessageFields, settings: Settings
) -> dict[str, MessageFields]:
    """Return the message for each of `topics`. `outputs` must hold what `select_outputs` returned for them."""
    depth_encoding = settings.depth_encoding
    encoders: dict[str, Callable[[], MessageFields]] = {
        "depth/camera_info": lambda: encode_camera_info(outputs.camera),
        "color/camera_info": lambda: encode_camera_info(outputs.camera),
        "depth/image_rect": lambda: encode_image(
            outputs.depth if depth_encoding == "32FC1" else outputs.depth_mm, depth_encoding
        ),
        "color/image_rect": lambda: encode_image(outputs.color, "rgb8"),
        "confidence": lambda: encode_image(outputs.confidence_uint8, "mono8"),
        "mask": lambda: encode_image(outputs.mask, "mono8"),
        "points": lambda: encode_cloud(outputs.cloud, dense=not settings.cloud_organized),
        "preview": lambda: encode_image(outputs.preview, "rgb8"),
    }
    return {topic: {"header": header, **encoders[topic]()} for topic in topics}
