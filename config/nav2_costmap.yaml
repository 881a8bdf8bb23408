# Adds the depth camera to the voxel layer of Nav2's stock local costmap. See docs/downstream.md.
local_costmap:
  local_costmap:
    ros__parameters:
      voxel_layer:
        # A grid 2 m high. Nav2 clears nothing from a sensor above the grid, and marks nothing above it.
        origin_z: 0.0
        z_resolution: 0.125
        z_voxels: 16
        # A merge replaces this line, so it must name every source. `scan` is the stock lidar; add any others.
        observation_sources: scan depth_marking depth_clearing namespaced_depth_marking namespaced_depth_clearing
        depth_marking:
          topic: /depth_sr/obstacles
          data_type: PointCloud2
          marking: true
          clearing: false
          min_obstacle_height: 0.05
          max_obstacle_height: 2.0
          obstacle_max_range: 2.5
        # The height limits also filter clearing rays, so this source accepts the floor and the ceiling.
        depth_clearing:
          topic: /depth_sr/clearing
          data_type: PointCloud2
          marking: false
          clearing: true
          min_obstacle_height: -10.0
          max_obstacle_height: 10.0
          raytrace_max_range: 3.0
        # The same in the robot's namespace. Relative topics resolve there from Kilted on; before, they stay unused.
        namespaced_depth_marking:
          topic: depth_sr/obstacles
          data_type: PointCloud2
          marking: true
          clearing: false
          min_obstacle_height: 0.05
          max_obstacle_height: 2.0
          obstacle_max_range: 2.5
        namespaced_depth_clearing:
          topic: depth_sr/clearing
          data_type: PointCloud2
          marking: false
          clearing: true
          min_obstacle_height: -10.0
          max_obstacle_height: 10.0
          raytrace_max_range: 3.0
