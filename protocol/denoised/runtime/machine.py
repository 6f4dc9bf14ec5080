"""Facts about this machine: its usable CPUs, its cache folder, and which addresses are its own."""

import ipaddress
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath


def cache_folder() -> Path:
    """Where results that are slow to make are kept. Raises RuntimeError if there is no home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "denoised")


def usable_cpus(root: Path = Path("/")) -> int:
    """How many CPUs this process may run on, or its tightest cgroup quota if that is less.

    A quota is rounded down: a thread that is throttled stalls all the others at their barrier.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = (_quota(folder) for folder in _cgroups(root))
    return max(1, min([allowed or 1, *(quota for quota in quotas if quota is not None)]))


def _cgroups(root: Path) -> Iterator[Path]:
    """The folders of our group and of its ancestors. A container may see only the last of them."""
    mount = root / "sys/fs/cgroup"
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            for name in {controllers, controllers and "cpu"}:
                yield from (mount / name / level for level in (group, *group.parents))


def _quota(folder: Path) -> int | None:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
        except (OSError, ValueError):  # the other version of cgroups, or a quota of "max"
            continue
        if quota > 0:
            return quota // period
    return None


_HOST_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::[0-9]*)?")


def is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback if is_ip_address(host) else host == "localhost"


def is_allowed_host(header: str, names: Collection[str] = ()) -> bool:
    """Whether a `Host` header has an IP address, localhost, or one of these lower-case names.

    Any other name may be a web site's, pointed at our address so that its pages can call us.
    """
    found = _HOST_HEADER.fullmatch(header.lower())
    host = (found[1] or found[2]) if found else ""
    return is_ip_address(host) or host in ("localhost", *names)
