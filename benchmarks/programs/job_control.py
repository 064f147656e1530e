"""Starts background jobs in its own Unix session, as a shell does, and waits for them.

  job_control.py COUNT shared|separate PAUSE_S COMMAND...

The jobs share one process group, or have one each. `{n}` in the command is the job's number.
As each job ends, "NUMBER STATUS" is appended to the file `statuses`. Unlike a shell's `wait`,
this keeps waiting for a job that is stopped.
"""

import os
import subprocess
import sys
import time


def main(count: str, groups: str, pause_s: str, *command: str) -> None:
    jobs: list[subprocess.Popen[bytes]] = []
    for n in range(int(count)):
        group = jobs[0].pid if groups == "shared" and jobs else 0
        words = [word.replace("{n}", str(n)) for word in command]
        jobs.append(subprocess.Popen(words, process_group=group))
        time.sleep(float(pause_s))
    numbers = {job.pid: n for n, job in enumerate(jobs)}
    with open("statuses", "a", buffering=1) as statuses:
        for _ in jobs:
            pid, status = os.wait()
            print(numbers[pid], os.waitstatus_to_exitcode(status), file=statuses)


if __name__ == "__main__":
    main(*sys.argv[1:])
