"""User and group names. Looked up once, since a directory service can be slow."""

import grp
import pwd
from functools import lru_cache

from governor.core.errors import Problem


@lru_cache(maxsize=4096)
def name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


@lru_cache(maxsize=4096)
def group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)


def uid_of(user: str) -> int:
    try:
        return int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise Problem(f"there is no user {user!r}; give a login name or a uid") from None


def existing_user(user: str) -> str:
    """Return the login name for a name or uid in the config."""
    try:
        return name(int(user)) if user.isdecimal() else pwd.getpwnam(user).pw_name
    except (KeyError, OverflowError):
        raise ValueError(f"there is no user {user!r}; check with `getent`") from None


def existing_group(group: str) -> str:
    try:
        return group_name(int(group)) if group.isdecimal() else grp.getgrnam(group).gr_name
    except (KeyError, OverflowError):
        raise ValueError(f"there is no group {group!r}; check with `getent`") from None
