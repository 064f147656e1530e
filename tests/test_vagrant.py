"""Which box `vagrant up` gets. The tests that need a VM are in vagrant/tests."""

import functools
import http.server
import json
import shutil
import socket
import tarfile
import threading
from contextlib import contextmanager

import pytest

from tests.conftest import need_programs
from tests.installation import CHECKOUT

PUBLIC_BOX = "debian/bookworm64"


class Catalogue(http.server.SimpleHTTPRequestHandler):
    def guess_type(self, path):
        return "application/json" if path.endswith(PUBLIC_BOX) else super().guess_type(path)


@contextmanager
def catalogue(directory):
    """Serves the public box, with no disk in it, on loopback."""
    handler = functools.partial(Catalogue, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        (directory / "metadata.json").write_text('{"provider": "libvirt"}')
        with tarfile.open(directory / "empty.box", "w") as box:
            box.add(directory / "metadata.json", "metadata.json")
        version = {"version": "1", "providers": [{"name": "libvirt", "url": f"{url}/empty.box"}]}
        (directory / PUBLIC_BOX).parent.mkdir()
        (directory / PUBLIC_BOX).write_text(json.dumps({"name": PUBLIC_BOX, "versions": [version]}))
        threading.Thread(target=server.serve_forever).start()
        try:
            yield url
        finally:
            server.shutdown()


@pytest.fixture
def unreachable():
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{taken.getsockname()[1]}"


@pytest.fixture
def builds_a_box(plain):
    """Runs get-box as on a host of some architecture, with a build-box that only reports."""
    need_programs("vagrant", "libvirtd")
    shutil.copytree(CHECKOUT / "vagrant", plain.directory / "vagrant")
    plain.script("vagrant/build-box", "echo BUILDING")

    def run(server, architecture="x86_64", *arguments):
        uname = plain.script("bin/uname", f"echo {architecture}")
        env = {"PATH": f"{uname.parent}:{plain.env['PATH']}", "VAGRANT_SERVER_URL": server}
        env["VAGRANT_CHECKPOINT_DISABLE"] = "1"
        get_box = plain.directory / "vagrant/get-box"
        return "BUILDING" in plain.run(get_box, "up", *arguments, env=env).stdout

    return run


def test_the_public_box_is_fetched_once_and_then_needs_no_network(
    builds_a_box, unreachable, tmp_path
):
    with catalogue(tmp_path) as url:
        assert not builds_a_box(url)
    assert not builds_a_box(unreachable)


def test_a_local_box_stands_in_when_the_public_one_cannot_be_reached(builds_a_box, unreachable):
    assert builds_a_box(unreachable)


def test_the_public_box_is_no_use_to_an_arm_host(builds_a_box, tmp_path):
    with catalogue(tmp_path) as url:
        assert builds_a_box(url, "aarch64")


def test_no_libvirt_box_is_built_for_virtualbox(builds_a_box, unreachable):
    assert not builds_a_box(unreachable, "x86_64", "--provider", "virtualbox")
