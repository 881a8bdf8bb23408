"""The real node, with the fault that is currently named in the file at $FAULT_FILE."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import torch

from hcgnet_ros.compilation import background
from hcgnet_ros.filters import obstacle_cloud
from hcgnet_ros.pipeline.upsampling import UpsamplingModel
from hcgnet_ros.ros.node import main

_upsample = UpsamplingModel.upsample
_load = UpsamplingModel.load
_compute_obstacle_points = obstacle_cloud.compute_obstacle_points
_obstacle_call_count = 0


def read_fault():
    return Path(os.environ["FAULT_FILE"]).read_text()


def upsample_with_fault(*arguments, **options):
    fault = read_fault()
    if fault == "memory":
        np.empty(2**60, np.uint8)
    if fault == "device":
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")
    if fault == "shape bug":
        torch.ones(2) + torch.ones(3)
    if fault == "key bug":
        raise KeyError
    if fault in ("hang", "busy loop"):
        print("hanging", flush=True)
        while read_fault() == fault:
            torch.ones(300, 300).matrix_power(8)
            if fault == "hang":
                time.sleep(0.05)
    return _upsample(*arguments, **options)


def load_with_fault(*arguments):
    if read_fault() == "slow disk":
        print("loading", flush=True)
        while read_fault() == "slow disk":
            time.sleep(0.05)
    return _load(*arguments)


def compute_obstacle_points_with_fault(*arguments):
    global _obstacle_call_count
    _obstacle_call_count += 1
    if read_fault() == "every second cloud" and _obstacle_call_count % 2:
        raise MemoryError
    return _compute_obstacle_points(*arguments)


def install_stub_compiler():
    """Make compilation return the module itself, at the first frame."""
    background.LOAD_DELAY_S = background.COMPILE_DELAY_S = 0
    background.can_compile = lambda: True
    background.get_compiled_function = lambda module, *_: module


def install_fault_injection():
    UpsamplingModel.upsample = upsample_with_fault
    UpsamplingModel.load = load_with_fault
    obstacle_cloud.compute_obstacle_points = compute_obstacle_points_with_fault


if __name__ == "__main__":
    install_fault_injection()
    sys.exit(main())
