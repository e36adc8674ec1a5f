"""The GPU as NVML sees it. Every stack's memory is measured here, from outside its process."""

import contextlib
import threading

import pynvml

SAMPLE_INTERVAL_S = 0.05


class Card:
    def __init__(self, index):
        pynvml.nvmlInit()
        self.handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        # CUDA and NVML may number the cards differently, but they agree on this.
        self.uuid = pynvml.nvmlDeviceGetUUID(self.handle)

    def describe(self):
        return {
            "name": pynvml.nvmlDeviceGetName(self.handle),
            "power_limit_w": pynvml.nvmlDeviceGetEnforcedPowerLimit(self.handle) // 1000,
            "driver": pynvml.nvmlSystemGetDriverVersion(),
        }

    def used_bytes(self):
        return pynvml.nvmlDeviceGetMemoryInfo(self.handle).used

    def bytes_by_process(self):
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(self.handle)
        return {process.pid: process.usedGpuMemory for process in processes}

    @contextlib.contextmanager
    def sampling(self, pid):
        """Gives a list that fills with the process's device bytes. It stays empty where NVML cannot tell."""
        samples, done = [], threading.Event()

        def sample():
            while not done.wait(SAMPLE_INTERVAL_S):
                if used_bytes := self.bytes_by_process().get(pid):
                    samples.append(used_bytes)

        thread = threading.Thread(target=sample)
        thread.start()
        try:
            yield samples
        finally:
            done.set()
            thread.join()
