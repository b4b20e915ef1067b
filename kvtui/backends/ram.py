"""Total and free RAM. psutil sees the host's, but in a container a cgroup's limit ends the process long before that."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil


class Ram(NamedTuple):
    total: int  # bytes
    free: int  # with the page cache, which the kernel reclaims before it kills


def ram(proc: Path = Path("/proc/self")) -> Ram:
    """The tightest of the host and every cgroup around this process. Total and free may come from different ones."""
    host = psutil.virtual_memory()
    bounds = [Ram(host.total, host.available)]
    for kind, folder in cgroups(proc, "memory"):
        with suppress(OSError):  # a root cgroup, or one without the memory controller, has no such files
            bounds += _v2(folder) if kind == "cgroup2" else _v1(folder)
    return Ram(min(each.total for each in bounds), max(0, min(each.free for each in bounds)))


def cgroups(proc: Path, wanted: str) -> Iterator[tuple[str, Path]]:
    """The file system type and folder of this process's cgroups with a controller, and of those mounted above them."""
    try:
        groups, mounts = (os.fsdecode((proc / name).read_bytes()).splitlines() for name in ("cgroup", "mountinfo"))
    except OSError:  # not Linux
        return
    paths = {name: path for _, names, path in (line.split(":", 2) for line in groups) for name in names.split(",")}
    for fields in (line.split(" ") for line in mounts):
        kind, options = fields[-3], fields[-1].split(",")
        controller = "" if kind == "cgroup2" else wanted if kind == "cgroup" and wanted in options else None
        if controller in paths:
            root, point = (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), each) for each in fields[3:5])
            if (own := PurePosixPath(paths[controller])).is_relative_to(root):
                inside = own.relative_to(root)
                yield from ((kind, Path(point, level)) for level in (inside, *inside.parents))


def _stat(folder: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, (folder / "memory.stat").read_text().splitlines())}


def _v2(folder: Path) -> list[Ram]:
    """Past `memory.high` a process is not killed, but throttled almost to a halt."""
    limits = [(folder / name).read_text().strip() for name in ("memory.max", "memory.high")]
    stat = _stat(folder)
    used = int((folder / "memory.current").read_text()) - stat["active_file"] - stat["inactive_file"]
    return [Ram(int(limit), int(limit) - used) for limit in limits if limit != "max"]


def _v1(folder: Path) -> list[Ram]:
    """No limit reads as a huge one. The hierarchical limit covers the cgroups above the mount too."""
    stat = _stat(folder)
    limit = min(int((folder / "memory.limit_in_bytes").read_text()), stat.get("hierarchical_memory_limit", 2**63))
    cached = stat.get("total_active_file", 0) + stat.get("total_inactive_file", 0)
    return [Ram(limit, limit - int((folder / "memory.usage_in_bytes").read_text()) + cached)]
