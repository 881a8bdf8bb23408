"""The steps from a camera's two images to upsampled depth and a point cloud, and the Python API."""
