"""Measures and limits the memory that one rank holds on its device. `monitor.MemoryMonitor` is the way in."""
