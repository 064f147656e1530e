"""Root talks to users' managers, and a user can put anything on that socket."""

import socket
import struct

import pytest

from governor.systemd import manager


@pytest.mark.parametrize("signature", [b"a()", b"a(()())", b"aa()", b"a", b"?"])
def test_an_answer_that_breaks_the_protocol_is_refused(signature):
    fields = b"\x08\x01g\0" + bytes([len(signature)]) + signature + b"\0"
    body = struct.pack("<II", 8, 4) + bytes(16)
    header = b"l\x02\0\x01" + struct.pack("<III", len(body), 1, len(fields)) + fields
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(header + bytes(-len(header) % 8) + body)
        with pytest.raises(manager.Refused, match="cannot be read"):
            manager.Connection(ours).call("GetUnit", "s", "a.scope")
