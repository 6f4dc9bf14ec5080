"""A process's resident memory, as Linux reports it."""

from pathlib import Path


def resident_bytes(pid: int | str, field: str) -> int:
    """`pid` may be "self". `field` is VmRSS for the present size, or VmHWM for the peak."""
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0])
