"""The `governor` command. `run` goes to the wrapper before anything slow is imported."""

import io
import sys


def main() -> None:
    if sys.argv[1:2] == ["run"] and sys.argv[2:3] not in (["--help"], ["-h"]):
        from governor.wrapper import run

        run(skip=2)

    if sys.argv[1:2] == ["runner"] and len(sys.argv) in (2, 4):  # not for users to type
        from governor.cli.runner import main as run_batch_jobs

        run_batch_jobs(*sys.argv[2:])
        return

    from governor.cli import launcher
    from governor.cli.app import main as command_line

    launcher.harden()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name need not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command_line()
    finally:
        if sys.argv[1:2] not in (["daemon"], []):  # a daemon leaves its jobs to the next one
            from governor.jobs import api

            api.free_abandoned_jobs()


if __name__ == "__main__":
    main()
