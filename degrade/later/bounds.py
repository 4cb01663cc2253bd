"""A time limit for background work that may also run as the process exits."""

from __future__ import annotations

import threading
from collections.abc import Callable

from degrade.core.threads import BODIES, Result, capture


def bounded(work: Callable[[], object], seconds: float) -> Result:
    ended = threading.Event()
    try:
        running = BODIES.submit(work, lambda _: ended.set())
    except RuntimeError:  # from Python 3.12 no thread starts at exit, and late is better than never
        return capture(work)
    ended.wait(seconds)
    return running.result or (None, TimeoutError())
