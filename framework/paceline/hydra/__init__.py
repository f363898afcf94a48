"""What lies between the input as people write it and the config that Hydra composes."""
