"""The network architectures, their registry, their weights files and their export to ONNX."""
