"""ROS messages without rclpy: decoding, synchronization and encoding, for the node and for bags."""
