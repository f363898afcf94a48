"""Asking NVML which GPUs hold a context of this process."""

import os

import pynvml


def gpus_of_this_process():
    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    lists = map(pynvml.nvmlDeviceGetComputeRunningProcesses, handles)
    return [gpu for gpu, found in enumerate(lists) if os.getpid() in [process.pid for process in found]]
