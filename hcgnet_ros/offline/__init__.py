"""Runs the pipeline on bags and image files, without ROS."""
