"""The `governor` command. `run`, `submit`, `wait` and `hook` avoid the slow imports."""

import gc
import io
import sys


def _import_msgspec_quickly() -> None:
    """Hide typing_extensions from msgspec, which has no need of it here, and would load much."""
    if "typing_extensions" not in sys.modules:
        sys.modules["typing_extensions"] = None  # type: ignore[assignment]
        import msgspec  # noqa: F401

        del sys.modules["typing_extensions"]


def _command() -> object:
    if sys.argv[1:2] == ["submit"]:
        from governor.cli.batch import quick_submit

        if arguments := quick_submit.parse(sys.argv[2:]):
            return quick_submit.queue_jobs(**arguments)

    if sys.argv[1:2] == ["wait"] and not any(word.startswith("-") for word in sys.argv[2:]):
        from governor.cli.batch import quick_wait

        gc.enable()
        quick_wait.wait_for(sys.argv[2:])
        return 0

    from governor.cli import app

    gc.enable()
    return app.main()


def main() -> None:
    if sys.argv[1:2] == ["run"] and sys.argv[2:3] not in (["--help"], ["-h"]):
        from governor.wrapper import run

        run(skip=2)

    if sys.argv[1:] == ["hook"] and not (sys.stdin and sys.stdin.isatty()):
        from governor.cli.quick_hook import answer

        answer()

    gc.disable()  # importing makes many objects, and no garbage
    _import_msgspec_quickly()

    if sys.argv[1:2] == ["runner"] and len(sys.argv) in (2, 4):  # not for users to type
        from governor.cli.batch.runner import main as run_batch_jobs

        gc.freeze()
        gc.enable()
        run_batch_jobs(*sys.argv[2:])
        return

    from governor.api import api
    from governor.cli import running
    from governor.cli.setup import launcher

    launcher.harden()
    sys.stdout = sys.stdout or io.TextIOWrapper(io.BytesIO())  # it is None if it was closed
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name need not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(running.status_of(_command))
    finally:
        if sys.argv[1:2] not in (["daemon"], []):  # a daemon leaves its jobs to the next one
            api.free_abandoned_jobs()
        gc.freeze()  # or Python would look through every object as it exits


if __name__ == "__main__":
    main()
