import fcntl
import os
import tempfile
from pathlib import Path

import pytest

# Tests run in parallel, so each process gets one thread. torch reads this when it is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
# Set before any test starts DDS, and inherited by the nodes that tests start.
os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
os.environ["HCGNET_COMPILE"] = "off"  # So that results can be compared bit by bit
os.environ.pop("ROS_STATIC_PEERS", None)
if os.environ.get("ROS_DISTRO") == "humble":
    os.environ["ROS_LOCALHOST_ONLY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def ros_domain_id():
    """Lock a domain id that no other pytest process on this machine uses. scripts/demo uses 50 to 99."""
    for domain_id in range(10, 50):
        descriptor = os.open(Path(tempfile.gettempdir(), f"hcgnet-domain-{domain_id}.lock"), os.O_RDONLY | os.O_CREAT)
        with open(descriptor) as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            os.environ["ROS_DOMAIN_ID"] = str(domain_id)
            yield domain_id
            return
    pytest.fail("ROS domain ids 10 to 49 are all locked by other pytest processes")


def _get_directory(name, description):
    if name not in os.environ:
        pytest.skip(f"{name} does not name {description}")
    return Path(os.environ[name])


@pytest.fixture(scope="session")
def data():
    return _get_directory("HCGNET_DATA", "the directory of real data")


@pytest.fixture(scope="session")
def reference():
    return _get_directory("HCGNET_REFERENCE", "the authors' reference outputs")


@pytest.fixture(scope="session")
def scoring_scripts():
    return _get_directory("HCGNET_JUDGES", "the directory of independent scoring scripts")


@pytest.fixture(scope="session")
def upsampler():
    from hcgnet_ros import Upsampler

    return Upsampler(device="cpu")


@pytest.fixture
def training(tmp_path):
    """The first arguments of a command that trains on one scene. The released checkpoints store its checksum."""
    from scenes import create_box_scene, create_texture

    from hcgnet_ros.io.images import write_color, write_depth

    color, depth = create_box_scene()
    write_color(tmp_path / "color/a.png", color // 2 + create_texture(240, 320) // 2)
    write_depth(tmp_path / "depth/a.png", depth)
    return ["train", "--data", str(tmp_path), "--out", str(tmp_path / "mine.safetensors")]


@pytest.fixture(scope="session")
def ros():
    rclpy = pytest.importorskip("rclpy")
    from hcgnet_ros.ros.process import configure_shared_memory

    previous_environment = dict(os.environ)
    configure_shared_memory(os.environ)
    rclpy.init(args=[])
    rclpy.create_node("loads_the_profile").destroy_node()
    for name in os.environ.keys() - previous_environment.keys():  # Nodes under test must set their own.
        del os.environ[name]
    yield
    rclpy.shutdown()


@pytest.fixture
def harness(ros, tmp_path):
    from ros_harness import RosHarness

    with RosHarness(tmp_path) as harness:
        yield harness
