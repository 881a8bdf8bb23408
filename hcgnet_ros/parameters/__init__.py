"""Parameters, camera presets and launch configuration. `ros2 launch` imports these: no torch, OpenCV or rclpy."""
