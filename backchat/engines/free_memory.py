"""How much memory models can have now."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from backchat.engines.memory_use import MAIN

# For each version of cgroups: where it is mounted, its limit and usage, and the usage that is only cache.
_V1 = "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_V2 = "sys/fs/cgroup", "memory.max", "memory.current", ""


def free_in(pool: str) -> float:
    """The free bytes in a pool. Infinite for a GPU that only CTranslate2 sees, since it cannot tell."""
    if pool == MAIN:
        memory = psutil.virtual_memory()
        if sys.platform == "darwin":
            # macOS's figure leaves out recently read files, and all that it would compress to make room.
            return max(memory.available, memory.total / 2)
        return min([memory.available, *cgroup_room(Path("/"))])
    from backchat.engines.llm.llama import library

    number, free = int(pool.partition(":")[2]), library.free_bytes()
    if number < len(free):
        return free[number]
    torch = sys.modules.get("torch")
    return (
        torch.cuda.mem_get_info(number)[0] if torch and number < torch.cuda.device_count() else float("inf")
    )


def cgroup_room(root: Path) -> Iterator[int]:
    """What each Linux control group around this process still allows. Cached files count as free."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(encoding="utf-8").splitlines()
    except OSError:
        return
    for _, controllers, name in (line.split(":", 2) for line in memberships):
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, prefix = _V1 if controllers else _V2
        group = Path(name.lstrip("/"))
        # In a container, the group's own folder is mounted as the root.
        for folder in (root / mount / part for part in [group, *group.parents]):
            with suppress(OSError, ValueError, KeyError):  # no such group, or its limit is "max"
                limit, usage = (int((folder / file).read_bytes()) for file in (limit_file, usage_file))
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cached = int(counts[f"{prefix}active_file"]) + int(counts[f"{prefix}inactive_file"])
                yield max(0, limit - usage + cached)
