"""The direction of imports between the subpackages."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "hcgnet_ros"
# Each layer may import those after it.
LAYERS = [
    *("cli", "training", "evaluation", "ros", "data", "offline", "messages", "pipeline", "calibration"),
    *("compilation", "models", "filters", "io", "geometry", "parameters", "utils"),
]


def list_imports(layer):
    trees = (ast.parse(path.read_text()) for path in (PACKAGE / layer).rglob("*.py"))
    nodes = [node for tree in trees for node in ast.walk(tree)]
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    from_imports = (node for node in nodes if isinstance(node, ast.ImportFrom))
    return modules | {f"{node.module}.{alias.name}" for node in from_imports for alias in node.names}


def test_every_module_is_in_a_layer():
    assert {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")} == {*LAYERS, "__init__.py"}


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_lower_layers(layer):
    names = [name.split(".") for name in list_imports(layer)]
    assert {name[1] for name in names if name[0] == "hcgnet_ros"} <= set(LAYERS[LAYERS.index(layer) :])
    assert layer == "ros" or "rclpy" not in {name[0] for name in names}


@pytest.mark.parametrize(
    ("module", "forbidden"),
    [
        ("parameters.launch_config", {"torch", "cv2", "rclpy"}),
        ("cli.play", {"hcgnet_ros.models", "hcgnet_ros.pipeline"}),
    ],
)
def test_lightweight_module_avoids_heavy_imports(module, forbidden):
    if module == "cli.play":
        pytest.importorskip("rclpy")
    code = f"import sys, hcgnet_ros.{module}; print(*{forbidden} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout == "\n"
