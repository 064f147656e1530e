import os
import shutil
import signal

import pytest

from governor.linux import proc
from governor.workspaces import naming
from tests.machine import ROOMY, until


@pytest.mark.parametrize(
    ("title", "expected"),
    [
        (
            "{cat} --type=gpu --files=/a/b.gif --x",
            ["{cat}", "--type=gpu", "--files=/a/b.gif", "--x"],
        ),
        ("{cat} serve /a/b", ["{cat}", "serve", "/a/b"]),
        ("/proc/self/exe --type=utility", ["{cat}", "--type=utility"]),
        ("/opt/My App/app --a=/b", ["/opt/My App/app", "--a=/b"]),
        ("/opt/My App/app", ["/opt/My App/app"]),
        ("npm run dev", ["npm", "run", "dev"]),
        ("node (vitest 1)", ["vitest", "1"]),
    ],
)
def test_a_title_is_read_as_a_program_and_its_arguments(plain, title, expected):
    cat = shutil.copy(shutil.which("cat"), plain.directory / "a cat")
    process = plain.start(title.format(cat=cat), executable=cat, stdin=-1)
    named = naming.named_argv(proc.find(process.pid))
    assert [word.decode() for word in named] == [word.format(cat=cat) for word in expected]


# Like a test runner, it listens, so that what it starts is a job of its own.
RUNNER = """
import os, signal, socket, sys
listener = socket.create_server(("127.0.0.1", 0))
while not os.path.exists("start"): pass
for is_command in (False, True):
    if not os.fork():
        listener.close()
        if is_command: os.execv(sys.executable, ["python", "suite.py"])
        while True: pass
signal.pause()
"""


def test_a_shells_own_python_is_a_job_and_sigterm_fails_its_commands_but_not_its_workers(plain):
    plain.start_daemon()
    (plain.work / "suite.py").write_text("while True: pass")
    plain.start("governor", "shell", "-L", ROOMY, "--", "python", "-c", RUNNER)
    [main] = until(plain.jobs)
    (plain.work / "start").touch()
    until(lambda: len(plain.jobs().keys() - {main}) == 2)
    for pid in plain.jobs().keys() - {main}:
        os.kill(pid, signal.SIGTERM)
    until(lambda: not plain.jobs().keys() - {main})
    ends = {job["program"]: job["outcome"] for job in plain.ask("history") if job["pid"] != main}
    assert ends == {"python": "ended", "suite.py": "failed"}
