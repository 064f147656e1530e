"""User and group names. A directory service can block, so the daemon asks it only in threads."""

import grp
import pwd
import threading
from contextlib import suppress

from governor.core.errors import Problem

QUICK_S = 0.02  # local files and caches answer within this

_names: dict[int, str] = {}


def look_up(uid: int) -> str:
    """Return a user's name, or the uid if there is none. This call blocks."""
    with suppress(KeyError, OverflowError):
        _names[uid] = pwd.getpwuid(uid).pw_name
    return _names.get(uid, str(uid))


def name(uid: int) -> str:
    """Return a user's name or, until a slow look-up has ended, the uid."""
    if uid not in _names:
        _names[uid] = str(uid)
        thread = threading.Thread(target=look_up, args=[uid], daemon=True)
        thread.start()
        thread.join(QUICK_S)
    return _names[uid]


def group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except (KeyError, OverflowError):
        return str(gid)


def is_in_group(group: str, uid: int, gids: list[int]) -> bool:
    """Whether a process has the group, or its user has been added to it since logging in."""
    if group in map(group_name, gids):
        return True
    try:
        return pwd.getpwuid(uid).pw_name in grp.getgrnam(group).gr_mem
    except KeyError:
        return False


def existing_uid(user: str) -> int:
    try:
        return int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise ValueError(f"there is no user {user!r}; check with `getent`") from None


def existing_gid(group: str) -> int:
    try:
        return int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except (KeyError, ValueError):
        raise ValueError(f"there is no group {group!r}; check with `getent`") from None


def uid_of(user: str) -> int:
    try:
        return existing_uid(user)
    except ValueError:
        raise Problem(f"there is no user {user!r}; give a login name or a uid") from None
