"""`paceline doctor` checks whether this machine can train.

checks.py judges the facts and prints the results. A broken library or driver can crash or hang whatever
loads it, so the facts come from child processes: probes.py asks torch and NVML, and selftest_worker.py runs
collectives under torchrun.
"""
