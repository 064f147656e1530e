"""`governor hook`, without the imports that would slow each of an agent's tool calls."""

import _socket
import json
import posix

from governor.shim import locate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

PATIENCE_S = 0.5  # for a daemon that does not answer
AFTER_A_CALL = ("PostToolUse", "PostToolUseFailure", "AfterTool")


def _read(receive: "Callable[[int], bytes]") -> "Any":
    return json.loads(b"".join(iter(lambda: receive(2**20), b"")))


def _ask(request: dict[str, object]) -> object:
    for spool in locate.spools():
        connection = _socket.socket(_socket.AF_UNIX)
        connection.settimeout(PATIENCE_S)
        try:
            locate.check_spool(spool)
            connection.connect(spool + b"/" + locate.CONTROL_SOCKET)
        except (OSError, locate.UnusableSpool):
            continue
        connection.sendall(json.dumps(request).encode() + b"\n")
        return _read(connection.recv).get("result")
    return None


def _answer() -> None:
    event = _read(lambda size: posix.read(0, size))
    if (name := event["hook_event_name"]) not in AFTER_A_CALL:
        return
    request: dict[str, object] = {"operation": "hook", "has_failed": name.endswith("Failure")}
    if isinstance(milliseconds := event.get("duration_ms"), int | float):
        request["duration"] = milliseconds / 1000
    if news := _ask(request):
        output = {"hookEventName": name, "additionalContext": f"governor: {news}"}
        print(json.dumps({"hookSpecificOutput": output}), flush=True)


def answer() -> None:
    """An agent would take an error, or any other output, for the failure of its call."""
    try:
        _answer()
    finally:
        posix._exit(0)
