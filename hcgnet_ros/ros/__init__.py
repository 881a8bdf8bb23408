"""The node and the player. No other package imports rclpy."""
