"""Puts the commands together."""

import os
import sys
from contextlib import suppress
from typing import Annotated

import typer

from governor import ctl
from governor.batch.store.directory import Directory
from governor.cli import (
    completion,
    daemon,
    doctor,
    explain,
    help_command,
    history,
    hook,
    install,
    protect,
    ps,
    queue,
    rm,
    shell,
    show,
    status,
    top,
    usage,
    wrap,
)
from governor.cli.batch import clean, log, retry, submit, wait
from governor.cli.common import Command
from governor.core.errors import Problem

app = typer.Typer(
    name="governor",
    cls=help_command.Commands,
    help="Keeps a machine responsive and within its memory, by making heavy jobs take turns.",
    rich_markup_mode=None,
    epilog="To govern all your terminals, run `governor install --user`. To try it on one build,"
    " run `governor shell -- make -j16`. For more, see `governor help COMMAND`.",
    pretty_exceptions_enable=False,
    add_completion="_GOVERNOR_COMPLETE" in os.environ,
    context_settings={"help_option_names": ["-h", "--help"]},
)
OPTIONS_FIRST = {"allow_interspersed_args": False}
NOT_RESUMING = (
    None,
    "daemon",
    "install",
    "uninstall",
    "completion",
    "submit",  # it does that itself
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"governor {version('governor')}")
        raise typer.Exit


@app.callback(invoke_without_command=True)
def _top_level(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    if context.invoked_subcommand is None:
        print(context.get_help())
    if context.invoked_subcommand not in NOT_RESUMING:
        with suppress(OSError):
            Directory().resume()  # as after a reboot


def run(
    command: Annotated[list[str], typer.Argument(metavar="[--] CMD...", help="The command.")],
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Give up unless it starts within this.")
    ] = None,
    memory: submit.Memory = None,
    max_memory: submit.MaxMemory = None,
    cpus: submit.Cpus = None,
    gpus: submit.Gpus = None,
    gpu_memory: submit.GpuMemory = None,
) -> None:
    """Run one command as a job.

    It waits for its turn. If no daemon is running, it starts at once, unless it needs a GPU.

    \b
    Example:
      governor run --memory 8G -- ffmpeg -i talk.mov talk.mp4
    """
    # Declared for the help and the manual. `__main__` normally gets there first, and faster.
    from governor import wrapper

    wrapper.run(skip=sys.argv.index("run") + 1)


app.command(cls=Command, context_settings=OPTIONS_FIRST)(shell.shell)
app.command(context_settings=OPTIONS_FIRST)(run)
app.command(cls=submit.SubmitCommand, context_settings=OPTIONS_FIRST)(submit.submit)
for function in (
    *(log.log, show.show, wait.wait, retry.retry, clean.clean),
    *(wrap.wrap, wrap.unwrap, daemon.daemon, queue.queue, rm.rm),
    *(ps.ps, protect.protect, hook.hook),
    *(top.top, status.status, explain.explain, history.history, usage.usage),
    *(doctor.doctor, install.install, install.uninstall),
):
    app.command(cls=Command)(function)
app.command()(completion.completion)
app.command("help")(help_command.show_help)
app.add_typer(ctl.app, name="ctl")


def main() -> object:
    try:
        return app(prog_name="governor", standalone_mode=False)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        message = " ".join(error.format_message().split()).rstrip(".")
        command = context.command_path if context else "governor"
        raise Problem(f"{message}; see `{command} --help`", status=2) from None
