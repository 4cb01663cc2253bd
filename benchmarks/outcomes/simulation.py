"""Simulated time for blocking code: each activity has a thread, and only the one that is due runs."""

import heapq
import itertools
import threading


class Simulation:
    def __init__(self, clock):
        """Takes over a sandbox's clock, so that degrade's waits are simulated too."""
        self.clock, clock.sleep = clock, self.sleep
        self.now = clock.monotonic
        self._due, self._order = [], itertools.count()
        self._ended = threading.Event()
        self._errors = []

    def start(self, at, activity):
        def run():
            try:
                activity()
            except BaseException as error:
                self._errors.append(error)
            self._hand_over()

        heapq.heappush(self._due, (at, next(self._order), threading.Thread(target=run, daemon=True).start))

    def sleep(self, seconds):
        bell = threading.Lock()
        bell.acquire()
        heapq.heappush(self._due, (self.now() + seconds, next(self._order), bell.release))
        self._hand_over()
        bell.acquire()

    def run(self):
        self._hand_over()
        self._ended.wait()
        if self._errors:
            raise self._errors[0]

    def _hand_over(self):
        if not self._due:
            return self._ended.set()
        at, _, resume = heapq.heappop(self._due)
        self.clock.reach(at)
        resume()
