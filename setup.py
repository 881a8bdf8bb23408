from glob import glob

from setuptools import find_packages, setup

PACKAGE = "hcgnet_ros"

setup(
    name=PACKAGE,
    version="0.4.0",
    description="Color-guided depth super-resolution for Kinect and ToF cameras",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages(include=[PACKAGE, f"{PACKAGE}.*"]),
    # hcgnet_ros/config links to config/, so that the presets can be found without ROS.
    package_data={PACKAGE: ["weights/*.safetensors", "config/*.*", "config/cameras/*.yaml"]},
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{PACKAGE}"]),
        (f"share/{PACKAGE}", ["package.xml"]),
        (f"share/{PACKAGE}/launch", glob("launch/*.launch.py")),
        (f"share/{PACKAGE}/config", glob("config/*.*")),
        (f"share/{PACKAGE}/config/cameras", glob("config/cameras/*.yaml")),
    ],
    # No bounds, so that pip never replaces what a user has. OpenCV is an extra, since pip knows it by several names
    # and would put one over another.
    install_requires=["numpy", "pyyaml", "safetensors", "torch", "tqdm"],
    extras_require={
        "bag": ["rosbags>=0.11"],
        "opencv": ["opencv-python-headless"],
        # A newer ml_dtypes needs NumPy 2, under which the OpenCV of Ubuntu no longer imports.
        "onnx": ["onnxscript", "onnxruntime", "ml_dtypes<0.7"],
        "plot": ["matplotlib"],
        "nyu": ["h5py"],
        "test": ["pytest"],
    },
    entry_points={"console_scripts": [f"depth_sr = {PACKAGE}.ros.node:main", f"hcgnet = {PACKAGE}.cli.main:main"]},
    zip_safe=False,
)
