"""Many deferred writes, drained by workers that are killed at random."""

import contextlib
import json
import random
import subprocess
import time
from collections import Counter

from degrade.core.clock import Clock
from degrade.ledger.opening import open_ledger
from degrade.ledger.records import JobRecord, WriteRecord

WRITES, WORKERS, KILLS = 2000, 4, 10

APP = """
    from degrade.pipeline.jobs import worker_of

    configure(lease=1.5, alerter=lambda incident: None)

    @idempotent(key="n", downstream_dedupes={dedupes})
    @defers(max_attempts=50, notify=lambda ended, n: note(n, to="told"))
    def open_ticket(n: int) -> int:
        if __name__ == "__main__":
            raise RateLimitError(None)
        time.sleep(0.003)
        note(n, request_id())
        if n == {writes} // 3 and not os.path.exists("died"):  # one kill at the worst moment, whatever the others meet
            note(to="died")
            os.killpg(os.getpgrp(), signal.SIGKILL)
        time.sleep(0.003)
        return n

    def defer_all():
        worker_of(degrade.core.world.runtime.world).stop(0)
        assert all(outcome(open_ticket, n).source == "deferred" for n in range({writes}))
"""


def drill(programs, worker, dedupes, set_up="    __name__ == '__main__' and defer_all()", midway=None, ready=bool):
    """`worker` is a worker's command. `set_up` ends the program, and calls `defer_all` when it is run as a script."""
    programs.write(APP.format(dedupes=dedupes, writes=WRITES) + set_up)
    programs.run("app.py")
    ready()
    with open(programs.folder / "workers.log", "w") as log:
        kills = _drain(programs, lambda: programs.start(*worker, stdout=log, stderr=subprocess.STDOUT), midway)

    sent = [line.split() for line in programs.lines()]
    # A service that dedupes acts once on each request id.
    effects = Counter(int(n) for n, _ in (set(map(tuple, sent)) if dedupes else sent))
    listed = json.loads(programs.run("-m", "degrade", "ledger", "list", "--kind", "write", "--json").stdout)
    unknown = {int(each["key"].strip("'")) for each in listed}
    done = {int(record.key.strip("'")) for record in programs.records(WriteRecord) if record.state == "done"}
    print(f"{kills} kills: {len(done)} done, {len(unknown)} unknown, {len(sent) - len(effects)} deduped")

    assert max(effects.values()) == 1, "a write was repeated"
    assert done | unknown == set(range(WRITES)) and done <= set(effects), "a write was lost"
    assert set(map(int, programs.lines("told"))) == set(range(WRITES))
    assert not (dedupes and unknown)
    assert kills >= KILLS // 2 and (len(sent) > WRITES if dedupes else WRITES // 3 in unknown)


def _drain(programs, start, midway):
    choose, workers = random.Random(7), [start() for _ in range(WORKERS)]
    marks = sorted(choose.sample(range(20, WRITES - 100), KILLS))
    give_up = time.monotonic() + 240
    with contextlib.closing(open_ledger(programs.env["DEGRADE_LEDGER"], Clock())) as ledger:
        while ledger.select(JobRecord, "due_at IS NOT NULL LIMIT 1"):
            progress = len(programs.lines())
            assert time.monotonic() < give_up, (progress, programs.lines("workers.log")[-30:])
            if marks and progress >= marks[0]:
                del marks[0]
                programs.kill(choose.choice(workers))
            if midway and progress >= WRITES // 2:
                midway = midway()
            workers = [each if each.poll() is None else start() for each in workers]  # as a supervisor would
            time.sleep(0.03)
    assert midway is None
    for each in workers:
        programs.kill(each)
    return KILLS - len(marks)
