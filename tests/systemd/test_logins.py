"""Which jobs may leave a login. A stand-in answers for logind; the VM has the real one."""

import shutil
import socketserver
import threading
from pathlib import Path

import jeepney
import pytest

from governor.systemd import manager
from tests.desktop import cgroup_of
from tests.machine import BURN, until

SSH, CONSOLE, DESKTOP = ("", "tty"), ("seat0", "tty"), ("seat0", "wayland")
SCOPE = {
    "TasksMax": ("t", 99),
    "SendSIGHUP": ("b", True),
    "TimeoutStopUSec": ("t", 1),
    "KillMode": ("s", "mixed"),
}


class SystemBus(socketserver.BaseRequestHandler):
    """Knows the logins 1 and 2. It notes a call for a new scope, and refuses it."""

    def handle(self):
        self.request.recv(999)
        self.request.sendall(b"OK 0\r\n")
        parser = jeepney.Parser()
        while data := self.request.recv(2**16):
            for call in parser.feed(data):
                self.request.sendall(self.answer(call).serialise(1))

    def answer(self, call):
        path, member = (call.header.fields[jeepney.HeaderFields[n]] for n in ("path", "member"))
        if member == "StartTransientUnit":
            self.server.has_been_asked = True
            return jeepney.new_error(call, "org.freedesktop.DBus.Error.Failed")
        seat, kind = self.server.logins.get(path, SSH)
        properties = {
            "KillExcludeUsers": ("as", []),
            "KillOnlyUsers": ("as", []),
            "KillUserProcesses": ("b", False),
            "DefaultTasksMax": ("t", 99),
            "Display": ("(so)", ("2", "/2")),
            "Seat": ("(so)", (seat, f"/{seat}")),
            "Type": ("s", kind),
        }
        if member == "Get":
            return jeepney.new_method_return(call, "v", (properties[call.body[1]],))
        if member == "GetAll":
            return jeepney.new_method_return(call, "a{sv}", (SCOPE,))
        return jeepney.new_method_return(call, "o", ("/1" if call.body == ("1",) else "/",))


@pytest.fixture
def bus(desktop):
    path = Path(f"/proc/{desktop.namespaces.pid}/root{manager.SYSTEM_BUS}")
    path.parent.mkdir()
    with socketserver.UnixStreamServer(str(path), SystemBus) as server:
        server.has_been_asked = False
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("this", "main", "program", "leaves"),
    [
        (SSH, SSH, "deploy", True),
        (SSH, DESKTOP, "deploy", False),
        (SSH, DESKTOP, "cc", True),
        (CONSOLE, SSH, "deploy", False),
    ],
)
def test_a_job_stays_if_polkit_would_take_it_for_another_kind_of_login(
    plain, desktop, bus, this, main, program, leaves
):
    bus.logins = {"/1": this, "/2": main}
    login = desktop.login()
    desktop.start_daemon(as_root=True)
    notes = desktop.status(login)["notes"]
    assert any("polkit" in note for note in notes) == (this != main)
    command = shutil.copy("/bin/sh", plain.directory / program)
    job = plain.start("governor", "run", command, "-c", BURN, **desktop.at(login))
    until(lambda: plain.state(job) == "running")
    assert bus.has_been_asked == leaves
    assert cgroup_of(job).parent == login
