"""What root does for another user, such as the one that a service runs as."""

import contextlib
import os
import pwd
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class User:
    uid: int
    gid: int
    name: str = ""
    home: str = ""


def user_named(name: str) -> User | None:
    try:
        entry = pwd.getpwnam(name)
    except KeyError:
        return None
    return User(entry.pw_uid, entry.pw_gid, name, entry.pw_dir)


def owner_for_root(folder: Path) -> User | None:
    """Files that root made in another user's folder would lock that user out."""
    if os.geteuid() != 0 or not folder.is_dir():
        return None
    status = folder.stat()
    return User(status.st_uid, status.st_gid) if status.st_uid != 0 else None


@contextlib.contextmanager
def acting_as(user: User | None) -> Iterator[None]:
    """With None, nothing changes."""
    with contextlib.ExitStack() as back:
        if user is not None:
            back.callback(os.setgroups, os.getgroups())
            os.setgroups(os.getgrouplist(user.name, user.gid) if user.name else [user.gid])
            back.callback(os.setegid, os.getegid())
            os.setegid(user.gid)
            back.callback(os.seteuid, os.geteuid())
            os.seteuid(user.uid)
        yield
