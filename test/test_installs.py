"""Each installation method gives an `hcgnet` that runs outside the checkout, with its own copy of the weights."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from scenes import create_box_scene, downsample_image

from hcgnet_ros.io.images import read_depth, write_color, write_depth

ROOT = Path(__file__).resolve().parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE_OPTIONS = ["--no-deps", "--no-build-isolation", "--no-index", "--use-pep517"]


@pytest.fixture
def source_directory(tmp_path):
    """Return a copy of the checkout, because these builds write into their source directory."""
    ignore = shutil.ignore_patterns(".*", "build", "install", "log", "runs", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "src/hcgnet_ros", symlinks=True, ignore=ignore)


def assert_upsamples(command, site, tmp_path):
    color, ground_truth = create_box_scene()
    write_color(tmp_path / "c.png", color)
    write_depth(tmp_path / "d.png", downsample_image(ground_truth, 4))
    arguments = ["upsample", "--color=c.png", "--depth=d.png", "--out=o.png"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    result = subprocess.run([*command, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert f"with {tmp_path}" in result.stderr  # The installed weights, not the checkout's
    assert read_depth(tmp_path / "o.png")[120, 160] == 1


@pytest.mark.compatibility
def test_wheel_has_weights_presets_and_unpinned_requirements(source_directory, tmp_path):
    subprocess.run([*PIP, "wheel", *OFFLINE_OPTIONS, "--wheel-dir", tmp_path, source_directory], check=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        [metadata] = (archive.read(name).decode() for name in archive.namelist() if name.endswith("METADATA"))
        assert {name for name in archive.namelist() if name.endswith(".safetensors")} == {
            f"hcgnet_ros/weights/{path.name}" for path in ROOT.glob("hcgnet_ros/weights/*.safetensors")
        }
        assert "hcgnet_ros/config/cameras/kinect2.yaml" in archive.namelist()
    # With no bounds and no OpenCV, pip has no reason to replace anything.
    requirements = {
        line.split(": ")[1] for line in metadata.splitlines() if "Requires-Dist" in line and "extra" not in line
    }
    assert requirements == {"numpy", "pyyaml", "safetensors", "torch", "tqdm"}
    subprocess.run([*PIP, "install", *OFFLINE_OPTIONS, "--target", tmp_path / "site", wheel], check=True)
    assert_upsamples([tmp_path / "site/bin/hcgnet"], tmp_path / "site", tmp_path)


@pytest.mark.slow
def test_pip_installs_from_git(source_directory, tmp_path):
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "."],
    ):
        subprocess.run(["git", *command], cwd=source_directory, check=True, capture_output=True)
    subprocess.run(
        [*PIP, "install", *OFFLINE_OPTIONS, "--target", tmp_path / "site", f"git+file://{source_directory}"], check=True
    )
    assert_upsamples([tmp_path / "site/bin/hcgnet"], tmp_path / "site", tmp_path)


def test_colcon_builds_with_symlink_install(source_directory, tmp_path):
    """test_launch.py covers the plain build."""
    pytest.importorskip("colcon_ros")
    subprocess.run([sys.executable, "-m", "colcon", "build", "--symlink-install"], cwd=tmp_path, check=True)
    script = 'source install/setup.bash && exec install/hcgnet_ros/lib/hcgnet_ros/hcgnet "$@"'
    assert_upsamples(["bash", "-c", script, "bash"], "", tmp_path)
    assert (tmp_path / "install/hcgnet_ros/share/hcgnet_ros/launch/kinect_sr.launch.py").is_file()


@pytest.mark.skipif(sys.version_info[:2] != (3, 10), reason="Ubuntu 22.04 has Python 3.10")
@pytest.mark.compatibility
def test_readme_install_steps_work_with_ubuntu_22_04_packages(source_directory, tmp_path):
    """Directories replace the packages from apt and rosdep, and torch comes from the current environment."""
    pytest.importorskip("colcon_ros")
    system_packages = ["packaging==21.3", "setuptools==59.6.0", "numpy==1.21.5"]
    subprocess.run([*PIP, "install", "--target", tmp_path / ".system", *system_packages], check=True)
    [block] = re.findall(r"```bash\n(sudo apt.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    venv_command, pip_command, *other_commands = block.splitlines()[2:]
    script = [
        "set -e",
        venv_command.replace("python3", shlex.quote(sys._base_executable)).replace("~", ".home"),
        'printf "%s\\n" "$@" > "$VIRTUAL_ENV/lib/python3.10/site-packages/system.pth"',
        'python -m pip install "setuptools>=77"  # As a newer torch would',
        pip_command,
        *other_commands,
        "python -c \"import numpy; assert numpy.__file__.startswith('$1')\"",
        "install/hcgnet_ros/lib/hcgnet_ros/hcgnet --help",
    ]
    package_directories = [tmp_path / ".system", sysconfig.get_path("purelib")]
    subprocess.run(["bash", "-c", "\n".join(script), "bash", *package_directories], cwd=tmp_path, check=True)
