"""Telling a live worker from a dead one: by its process on this machine, and by its lease elsewhere."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable

from degrade.core.errors import LedgerError
from degrade.core.threads import Duty, Forkable
from degrade.core.values import digest
from degrade.core.world import after_fork, log, new_id


def _started(pid: int) -> str | None:
    """When a process started, which tells it from a later one with the same id. Empty for a zombie."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    return "" if fields[0] == b"Z" else fields[19].decode()


@functools.cache
def _this_process() -> tuple[str, int, str | None]:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            machine = digest((file.read(), os.readlink("/proc/self/ns/pid"), os.uname().nodename))[:16]
    except OSError:  # not Linux: only leases tell
        machine = ""
    return machine, os.getpid(), _started(os.getpid())


after_fork(_this_process.cache_clear)


def new_holder() -> str:
    machine, pid, started = _this_process()
    return f"{machine}:{pid}:{started}:{new_id()[:16]}"


def is_alive(holder: str | None, lease_until: float, now: float) -> bool:
    """Whether the holder may still be working. One that is only stalled has not ended, whatever its lease says."""
    if holder is None:
        return False
    machine, pid, started, _ = holder.split(":")
    if machine and machine == _this_process()[0]:
        try:
            os.kill(int(pid), 0)  # signal 0 only asks
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
        if (found := _started(int(pid))) is not None:
            return found == started
    return now < lease_until


class Heartbeat(Forkable):
    """Renews the leases that this process holds, a few times in each one's length."""

    def __init__(self) -> None:
        super().__init__()
        self.duty: Duty = Duty("degrade-heartbeat", self._beat)

    def reset(self) -> None:
        super().reset()
        self.held: dict[str, tuple[Callable[[], object], float, float]] = {}
        self.interval: float | None = None

    def keep(self, holder: str, renew: Callable[[], object], lease: float) -> None:
        with self.lock:
            self.held[holder] = renew, lease / 4, time.monotonic()
            if self.interval is None or lease / 4 < self.interval:
                self.interval = lease / 4
                self.duty.wake()

    def drop(self, holder: str) -> None:
        self.held.pop(holder, None)

    def _beat(self) -> float | None:
        for renew, interval, since in list(self.held.values()):
            try:
                if time.monotonic() - since > interval / 2:  # most writes end long before their lease needs it
                    renew()
            except LedgerError as error:
                log.warning("A lease could not be renewed. %s", error)
        with self.lock:
            self.interval = min((interval for _, interval, _ in list(self.held.values())), default=None)
            return self.interval


HEARTBEAT = Heartbeat()
