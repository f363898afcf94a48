"""The Hydra presets, found as pkg://paceline.configs."""
