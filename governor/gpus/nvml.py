"""The helper process that reads NVIDIA's driver. `gpu_driver.py` starts it.

Its standard input is a socket, on which it answers each message with a `Reading`.
"""

import os
import signal
from contextlib import suppress
from typing import Any

import msgspec
import pynvml

from governor.core.gpu import NO_DRIVER, NO_MIG, Gpu, Reading

HANG_S = 60  # by then the daemon has killed us, unless it has died
BUSY_PERCENT = 25
DESKTOP_SIZE = 2**29  # bytes; a desktop's programs may compute a little, as to encode video


def _if_supported(query: Any, handle: Any, default: Any) -> Any:
    try:
        return query(handle)
    except pynvml.NVMLError_NotSupported:
        return default


def _processes(query: Any, handle: Any) -> dict[int, int | None]:
    """Return each pid's bytes, or None where the driver has no figure."""
    sizes: dict[int, int | None] = {}
    for process in _if_supported(query, handle, []):  # a pid out of sight may be there many times
        size = process.usedGpuMemory
        sizes[process.pid] = None if size is None else size + (sizes.get(process.pid) or 0)
    return sizes


def _describe(index: int, handle: Any) -> Gpu:
    gpu = Gpu(index, pynvml.nvmlDeviceGetUUID(handle), "NVIDIA GPU", 0, 0)
    with suppress(UnicodeDecodeError):  # driver 555 under WSL
        gpu.name = pynvml.nvmlDeviceGetName(handle)
    # Under MIG the queries below need privileges.
    if _if_supported(pynvml.nvmlDeviceGetMigMode, handle, [0])[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
        gpu.unusable = f"is in MIG mode; {NO_MIG}"
        return gpu
    mode = _if_supported(pynvml.nvmlDeviceGetComputeMode, handle, pynvml.NVML_COMPUTEMODE_DEFAULT)
    gpu.is_exclusive = mode != pynvml.NVML_COMPUTEMODE_DEFAULT
    # Processes before memory: what a job takes in between then counts twice, not never.
    computing = _processes(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    drawing = _processes(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle)
    memory = _if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle, None)
    if memory is None:
        gpu.unusable = "has no memory of its own, which is not supported"
        return gpu
    if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
        gpu.unusable = "is in the compute mode `prohibited`"
    with suppress(pynvml.NVMLError):  # not every driver under WSL has this
        gpu.is_busy = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu >= BUSY_PERCENT
    gpu.total, gpu.free = memory.total, memory.free
    gpu.processes = [
        (pid, size)
        for pid, size in computing.items()
        if pid not in drawing or (size or 0) > DESKTOP_SIZE
    ]
    gpu.unlisted = max(memory.used - sum(size or 0 for size in (drawing | computing).values()), 0)
    return gpu


def _gpus() -> list[Gpu]:
    """Number the GPUs as CUDA does under PCI_BUS_ID. NVML promises no order of its own."""
    handles = []
    for number in range(pynvml.nvmlDeviceGetCount()):
        try:
            handles.append(pynvml.nvmlDeviceGetHandleByIndex(number))
        except pynvml.NVMLError_NoPermission:  # CUDA does not count these either
            continue

    def address(handle: Any) -> tuple[int, int, int]:
        pci = pynvml.nvmlDeviceGetPciInfo(handle)
        return pci.domain, pci.bus, pci.device

    return [_describe(*each) for each in enumerate(sorted(handles, key=address))]


def _read(is_first: bool) -> Reading:
    """One GPU's failure spoils the whole reading, since the others' indices are then in doubt."""
    try:
        if is_first:
            pynvml.nvmlInit()
        return Reading(_gpus())
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return Reading(problem=NO_DRIVER)
    except pynvml.NVMLError_FunctionNotFound:
        return Reading(problem="the NVIDIA driver is too old; version 510 or later is needed")
    except pynvml.NVMLError as error:
        return Reading(problem=f"the NVIDIA driver fails with `{error}`; see `nvidia-smi`")


def main() -> None:
    is_first = True
    while os.read(0, 1):
        signal.alarm(HANG_S)
        os.write(0, msgspec.json.encode(_read(is_first)))
        signal.alarm(0)
        is_first = False


if __name__ == "__main__":
    main()
