"""User and group names. Looked up once, since a directory service can be slow."""

import grp
import pwd
from functools import lru_cache

from governor.errors import Problem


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
