import time

from governor.cli.common import Json, print_json, print_table
from governor.core import text
from governor.jobs import api


def queue(as_json: Json = False) -> None:
    """List every job, in the order in which they will run, and why each waits."""
    jobs = api.ask(api.Request("queue"))
    if as_json:
        print_json(jobs)
    elif not jobs:
        print("no jobs")
    else:
        print_table(
            ("ID", "USER", "BUILD", "STATE", "AGE", "REASON", "COMMAND"),
            (
                (
                    job["id"],
                    job["user"],
                    job["build"],
                    job["state"],
                    text.duration(max(0, time.time() - job["started"])),
                    "" if job["state"] == "running" else job["reason"],
                    text.command([job["program"], *job["argv"][1:]]),
                )
                for job in jobs
            ),
        )
