"""Camera models, rigid transforms, rectification, registration and point clouds."""
