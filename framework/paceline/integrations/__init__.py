"""Paceline under other libraries' trainers. Each module imports its library, which is an extra."""
