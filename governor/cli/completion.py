"""Shell completion: the script for each shell, and the job ids that it offers."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Literal

import typer
from typer.completion import get_completion_script  # type: ignore[attr-defined]

from governor.batch.store.directory import Directory
from governor.core.errors import Problem
from governor.report import view

Shell = Literal["bash", "zsh", "fish"]


def script(shell: str) -> str:
    return get_completion_script(
        prog_name="governor", complete_var="_GOVERNOR_COMPLETE", shell=shell
    )


def completion(shell: Annotated[Shell, typer.Argument(metavar="bash|zsh|fish")]) -> None:
    """Print the script that makes Tab complete commands and job ids.

    \b
    Examples:
      governor completion bash >> ~/.bashrc
      governor completion zsh >> ~/.zshrc
      governor completion fish > ~/.config/fish/completions/governor.fish
    """
    print(script(shell))


def _words(jobs: Sequence[view.View]) -> list[str]:
    names = (job.name for job in jobs if job.name and job.name.replace("-", "_").isidentifier())
    return [*(str(job.id) for job in jobs), *dict.fromkeys(names)]


def job_ids() -> list[str]:
    """Return the ids and names of the jobs that are waiting or running."""
    from governor.batch import views

    with suppress(Problem, OSError):
        return _words(views.queue(Directory(), view.queue()).jobs)
    return []


def batch_ids() -> list[str]:
    """Return the ids and names of the user's batch jobs, with those that have ended."""
    from governor.batch import views

    with suppress(Problem, OSError):
        directory = Directory()
        return _words([*views.history(directory), *views.queue(directory, []).jobs])
    return []
