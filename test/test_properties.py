"""Properties that hold for any input, tested on seeded random inputs."""

import contextlib
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from scenes import compress_image, create_message, render_plane_depth

from hcgnet_ros.geometry.camera import Camera, Transform
from hcgnet_ros.geometry.registration import Registration
from hcgnet_ros.messages.fields import encode_transform
from hcgnet_ros.messages.images import decode_color, decode_depth
from hcgnet_ros.messages.matching import ApproximateTimeMatcher, StampedMessage
from hcgnet_ros.messages.synchronizer import RgbdSynchronizer
from hcgnet_ros.messages.topics import CAMERA_INFO_INPUTS, FRAME_TOPICS, IMAGE_INPUTS
from hcgnet_ros.messages.transforms import TransformBuffer
from hcgnet_ros.offline.replay import encode_driver_frame
from hcgnet_ros.offline.sample_scene import create_sample_rig, render_sample_frame
from hcgnet_ros.parameters.declarations import Settings
from hcgnet_ros.pipeline.pipeline import Pipeline
from hcgnet_ros.utils.errors import InputError

NS_PER_MS = 10**6


@pytest.fixture(params=range(8))
def rng(request):
    return np.random.default_rng(request.param)


def create_random_transform(rng, meters, radians):
    matrix = np.eye(4)
    matrix[:3, :3] = cv2.Rodrigues(rng.normal(0, radians, 3))[0]
    matrix[:3, 3] = rng.normal(0, meters, 3)
    return Transform.from_matrix(matrix)


def create_synchronizer():
    return RgbdSynchronizer({name: name for name in IMAGE_INPUTS + CAMERA_INFO_INPUTS}, Settings())


def test_decode_depth_is_independent_of_layout(rng):
    for _ in range(50):
        height, width = rng.integers(1, 20, 2).tolist()
        is_bigendian = int(rng.integers(2))
        millimeters = rng.integers(1, 65535, (height, width))
        encoding, dtype, values = [("16UC1", "u2", millimeters), ("32FC1", "f4", millimeters / 1000)][rng.integers(2)]
        rows = np.pad(
            values.astype("<>"[is_bigendian] + dtype).view(np.uint8),
            ((0, 0), (0, rng.integers(8))),
            constant_values=7,
        )
        fields = {
            "height": height,
            "width": width,
            "step": rows.shape[1],
            "is_bigendian": is_bigendian,
            "encoding": encoding,
        }
        np.testing.assert_allclose(
            decode_depth(create_message(fields, data=rows.tobytes())), millimeters / 1000, rtol=1e-6
        )


def test_truncated_payload_never_decodes_to_another_image(rng):
    color = rng.integers(0, 256, (24, 32, 3), np.uint8)
    millimeters = rng.integers(1, 9000, (24, 32), np.uint16)
    for decode, image_format, data in [
        (decode_color, "jpeg", compress_image(color, ".jpg")),
        (decode_color, "png", compress_image(color)),
        (decode_depth, "16UC1; compressedDepth", bytes(12) + compress_image(millimeters)),
    ]:
        complete_image = decode(create_message({"format": image_format, "data": data}))
        for length in rng.integers(len(data), size=10):
            with contextlib.suppress(InputError):
                np.testing.assert_array_equal(
                    decode(create_message({"format": image_format, "data": data[:length]})), complete_image
                )


def test_corrupt_fields_give_output_or_input_error(rng):
    rig = create_sample_rig(48, 36, registered=True)
    pipeline = Pipeline(Settings(device="cpu"))
    integers = (0, 1, 2, 7, 65536, 2**32 - 1)
    numbers = (0, -1, 1e-300, 1e-9, 1e9, 1e300, np.nan, np.inf)
    outcomes = set()
    for _ in range(60):
        frame = encode_driver_frame(*render_sample_frame(rig), rig)
        fields = frame[rng.choice(list(frame))]
        fields = fields["roi"] if "roi" in fields and rng.random() < 0.2 else fields
        for name in rng.choice([name for name in fields if name not in ("data", "roi")], 2):
            if isinstance(fields[name], np.ndarray):
                fields[name][rng.integers(len(fields[name]))] = rng.choice(numbers)
            else:
                texts = ("", "mono16", "32FC1", "bgra8", "equidistant")
                fields[name] = str(rng.choice(texts)) if isinstance(fields[name], str) else int(rng.choice(integers))
        synchronizer = create_synchronizer()
        [rgbd] = [rgbd for name in frame for rgbd in synchronizer.add_message(name, create_message(frame[name]), 0)]
        try:
            outputs = rgbd.compute_messages(pipeline, FRAME_TOPICS)
        except InputError:
            outcomes.add("rejected")
            continue
        outcomes.add("published")
        assert outputs["depth/image_rect"]["width"] == outputs["depth/camera_info"]["width"]
        assert np.isfinite(outputs["depth/camera_info"]["k"]).all()
    assert outcomes == {"rejected", "published"}


def test_matcher_pairs_correctly_despite_loss_and_delay(rng):
    skew = rng.integers(-12, 13)
    lag = rng.integers(-200, 200)
    kept = {stream: np.flatnonzero(rng.random(200) > 0.1) for stream in ("color", "depth")}
    images = []
    for stream, frames in kept.items():
        stamps = 1000 + 33 * frames + rng.integers(-1, 2, len(frames)) + skew * (stream == "depth")
        arrivals = np.maximum.accumulate(stamps + rng.integers(40, size=len(frames)) + lag * (stream == "depth"))
        images += [
            (stream, StampedMessage(int(a) * NS_PER_MS, int(b), int(frame)))
            for a, b, frame in zip(stamps, arrivals, frames)
        ]
    matcher = ApproximateTimeMatcher(16 * NS_PER_MS)
    images.sort(key=lambda image: image[1].arrival_ns)
    pairs = [
        (color.message, depth.message)
        for stream, image in images
        for color, depth in matcher.add_image(image, stream == "depth")
    ]
    assert pairs == [(frame, frame) for frame in np.intersect1d(*kept.values())]


def test_synchronizer_matches_camera_info_in_any_arrival_order(rng):
    rig = create_sample_rig(16, 12, registered=True)
    synchronizer = create_synchronizer()
    rgbd_frames = []
    frame = encode_driver_frame(*render_sample_frame(rig), rig)
    events = []
    delays = {name: rng.integers(70) for name in frame}
    for index in range(60):
        for name in frame:
            events.append((33 * index + rng.integers(30) + delays[name], index, name))
    for arrival, index, name in sorted(events):
        message = create_message(frame[name], stamp=(1 + index) * 33 * NS_PER_MS, index=index)
        rgbd_frames += synchronizer.add_message(name, message, arrival * NS_PER_MS)
    assert len(rgbd_frames) == 60
    # It takes a few frames to learn that the camera sends an info with each.
    assert all(
        camera.info.index == camera.image.index for rgbd in rgbd_frames[6:] for camera in (rgbd.color, rgbd.depth)
    )


@pytest.mark.parametrize("period", [2, 3, 30])
@pytest.mark.parametrize("order", [(*IMAGE_INPUTS, *CAMERA_INFO_INPUTS), (*CAMERA_INFO_INPUTS, *IMAGE_INPUTS)])
def test_synchronizer_does_not_wait_for_infrequent_camera_info(period, order):
    rig = create_sample_rig(16, 12, registered=True)
    synchronizer = create_synchronizer()
    frame = encode_driver_frame(*render_sample_frame(rig), rig)
    for index in range(100):
        stamp = (1 + index) * 33 * NS_PER_MS
        names = IMAGE_INPUTS if index % period else order
        rgbd_frames = [
            rgbd for name in names for rgbd in synchronizer.add_message(name, create_message(frame[name], stamp), stamp)
        ]
        assert [rgbd.stamp_ns for rgbd in rgbd_frames] == [stamp]


@pytest.mark.parametrize(("is_resized", "expected"), [(False, [1, 2, 3, 4, 5]), (True, [1, 2, 3, 5])])
def test_lost_camera_info_drops_frame_only_if_calibration_changed(is_resized, expected):
    synchronizer = create_synchronizer()
    rgbd_frames = []
    for stamp in range(1, 6):
        rig = create_sample_rig(32 if is_resized and stamp >= 4 else 16, 12, registered=True)
        for name, fields in encode_driver_frame(*render_sample_frame(rig), rig).items():
            if stamp != 4 or name in IMAGE_INPUTS:
                rgbd_frames += synchronizer.add_message(name, create_message(fields, stamp * 33 * NS_PER_MS), 0)
    assert [rgbd.stamp_ns // (33 * NS_PER_MS) for rgbd in rgbd_frames] == expected


@pytest.mark.parametrize(("width", "expected"), [(16, 20), (32, 3)])
def test_stopped_camera_info_applies_only_to_its_size(width, expected):
    synchronizer = create_synchronizer()
    rgbd_frames = []
    for stamp in range(1, 21):
        rig = create_sample_rig(16 if stamp < 4 else width, 12, registered=True)
        for name, fields in encode_driver_frame(*render_sample_frame(rig), rig).items():
            if stamp < 4 or name in IMAGE_INPUTS:
                rgbd_frames += synchronizer.add_message(name, create_message(fields, stamp * 33 * NS_PER_MS), 0)
    assert len(rgbd_frames + synchronizer.flush()) == expected


def test_synchronizer_ignores_much_later_camera_info():
    rig = create_sample_rig(16, 12, registered=True)
    synchronizer = create_synchronizer()
    frame = encode_driver_frame(*render_sample_frame(rig), rig)
    arrivals = dict.fromkeys(IMAGE_INPUTS, 0) | dict.fromkeys(CAMERA_INFO_INPUTS, 5000 * NS_PER_MS)
    assert not [
        rgbd
        for name, arrival_ns in arrivals.items()
        for rgbd in synchronizer.add_message(name, create_message(frame[name]), arrival_ns)
    ]


def test_transform_buffer_connects_any_two_frames(rng):
    poses = [np.eye(4)]
    links = []
    transforms = TransformBuffer()
    for child in range(1, 12):
        parent = rng.integers(child)
        link = create_random_transform(rng, 1, 1)
        poses.append(poses[parent] @ link.matrix)
        links.append(encode_transform(rng.choice(("", "/")) + f"f{parent}", f"f{child}", link))
    for index in rng.permutation(len(links)):
        transforms.add_message(create_message({"transforms": [links[index]]}))
    for source, target in rng.integers(12, size=(20, 2)):
        actual = transforms.lookup_transform(f"f{source}", f"f{target}").matrix
        np.testing.assert_allclose(actual, np.linalg.inv(poses[target]) @ poses[source], atol=1e-6)


def test_registration_preserves_planes(rng):
    for _ in range(4):
        source = Camera.from_focal_length(*rng.integers(60, 120, 2).tolist(), focal=rng.uniform(80, 110))
        source = replace(source, distortion=(rng.normal(0, 0.04), rng.normal(0, 0.01), 0.0, 0.0, 0.0))
        target = Camera.from_focal_length(*rng.integers(50, 90, 2).tolist(), focal=rng.uniform(190, 260))
        pose = create_random_transform(rng, 0.02, 0.02)
        normal = (*rng.normal(0, 0.2, 2), 1)
        distance = rng.uniform(1, 5)
        register = Registration(source, target, pose, torch.device("cpu"))
        actual = register(torch.from_numpy(render_plane_depth(source, np.array(normal), distance, pose))).numpy()
        assert np.isfinite(actual).mean() > 0.98
        assert np.nanmax(np.abs(actual / render_plane_depth(target, np.array(normal), distance) - 1)) < 0.003


def test_registration_creates_no_intermediate_depth(rng):
    camera = Camera.from_focal_length(80, 60, focal=70)
    depth = np.kron(rng.choice((1, 3, np.nan), (12, 16)), np.ones((5, 5))).astype(np.float32)
    pose = Transform((*rng.normal(0, 0.04, 2).tolist(), 0.0))
    actual = Registration(camera, camera.resize(*rng.integers(40, 200, 2).tolist()), pose, torch.device("cpu"))(
        torch.from_numpy(depth)
    ).numpy()
    assert set(np.unique(actual[np.isfinite(actual)].round(3))) == {1, 3}
