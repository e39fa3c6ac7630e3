"""Asks the operating system for a user's groups."""

import os
import sys

import anyio.to_thread


async def resolve(user: str) -> list[str]:
    # The databases may be on a directory server, and a lookup would hold up the loop for as long as that takes.
    return await anyio.to_thread.run_sync(_look_up, user)


def _look_up(user: str) -> list[str]:
    if sys.platform == "win32":
        raise OSError("Windows has no group database: give UserGroupCache a resolver")
    import grp
    import pwd

    primary = pwd.getpwnam(user).pw_gid
    names = []
    for gid in dict.fromkeys([primary, *os.getgrouplist(user, primary)]):
        try:
            names.append(grp.getgrgid(gid).gr_name)
        except KeyError:  # a group need not have a name
            names.append(str(gid))
    return names
