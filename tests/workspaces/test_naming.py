import shutil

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
    until(lambda: any(proc.arguments(process.pid, 1)))  # its exec has finished
    named = naming.named_argv(proc.find(process.pid))
    assert [word.decode() for word in named] == [word.format(cat=cat) for word in expected]


def test_a_shells_own_python_is_a_job(plain):
    plain.start_daemon()
    plain.start("governor", "shell", "-L", ROOMY, "--", "python", "-c", "while True: pass")
    assert [job["program"] for job in until(plain.jobs).values()] == ["python"]
