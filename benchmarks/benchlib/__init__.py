"""What the suites, the workers and the GPU check share."""
