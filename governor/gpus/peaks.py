"""The GPU memory that commands and groups have needed, for `--gpu-memory auto`."""

from governor.core.gpu import AUTO, WHOLE
from governor.core.job import Job, State

KEYS_KEPT = 5000
RUNS_KEPT = 10
MARGIN = 1.1  # a peak can fall between two readings
LEAST_SHARE = 2**28  # bytes; a CUDA context alone takes about this much
LONG_RUN_S = 30.0  # a run whose exit status is not known may have failed, if it was shorter


def _keys(job: Job) -> list[str]:
    group = job.gpu_ask and job.gpu_ask.group
    return [job.command, f"{job.uid}/{group}"] if group else [job.command]


class GpuPeaks:
    def __init__(self) -> None:
        self.runs: dict[str, list[int]] = {}  # the most recently used key is last

    def share(self, job: Job) -> int:
        """Return the bytes that a job is to have on each of its GPUs, or WHOLE."""
        asked = job.gpu_ask.memory if job.gpu_ask else WHOLE
        if asked == AUTO:
            peaks = next(filter(None, map(self.runs.get, _keys(job))), [WHOLE])
            asked = round(max(peaks) * MARGIN)
        return asked and max(asked, LEAST_SHARE)

    def learn(self, job: Job, now: float) -> None:
        """Note a job that has ended.

        A run that was cut short may not have reached its peak, so it only ever raises an estimate.
        If it failed on a share, that may have been too small, and the next run gets a whole GPU.
        """
        if not (job.gpus and job.gpu_ask):
            return
        is_cut_short = bool(job.removed or job.ended_as)
        is_long = job.time_in(State.RUNNING, now) >= LONG_RUN_S
        is_complete = not is_cut_short and (
            is_long if job.exit_status is None else not job.exit_status
        )
        was_guessed = job.gpu_ask.memory == AUTO and job.gpus.share != WHOLE
        for key in _keys(job):
            peaks = self.runs.pop(key, [])
            if was_guessed and job.exit_status and not is_cut_short:
                continue
            if job.peak_gpu_memory > (0 if is_complete else max(peaks, default=2**63)):
                peaks = [*peaks, job.peak_gpu_memory][-RUNS_KEPT:]
            if peaks:
                self.runs[key] = peaks
        while len(self.runs) > KEYS_KEPT:
            del self.runs[next(iter(self.runs))]
