import shutil
import signal

import pytest

from governor.kernel import proc
from governor.server import naming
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


def test_a_shells_own_python_command_is_a_job_and_its_worker_does_not_fail(plain):
    plain.start_daemon()
    (plain.work / "worker.py").write_text("while True: pass")
    code = (
        "import os, subprocess, sys\n"
        "worker = subprocess.Popen([sys.executable, 'worker.py'])\n"
        "while not os.path.exists('go'): pass\n"
        "worker.terminate()\n"
        "while True: pass"
    )
    plain.start("governor", "shell", "-L", ROOMY, "--", "python", "-c", code)
    until(lambda: len(plain.jobs()) == 2)
    (plain.work / "go").touch()
    until(lambda: plain.ask("history"))
    [main] = plain.jobs()
    plain.run("sh", "-c", f"kill {main}")
    until(lambda: not plain.jobs())
    ends = [(job["program"], job["outcome"], job["signal"]) for job in plain.ask("history")]
    assert ends[0] == ("worker.py", "ended", signal.SIGTERM)
    assert ends[1][0] == "python"
