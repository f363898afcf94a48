"""Rank, device and process groups. The only part that reads torchrun's variables."""
