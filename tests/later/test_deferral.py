"""`@defers`, on the sandbox's clock."""

import asyncio
import datetime
import functools
import threading

import attrs
import pytest

from degrade import (
    Circuit,
    Deferred,
    Escalated,
    OutcomeUnknown,
    RateLimitError,
    Rejected,
    TurnInput,
    configure,
    defers,
    escalates,
    guarded,
    idempotent,
    outcome,
    request_id,
    turn,
)
from degrade.core.world import runtime
from degrade.later import jobs
from degrade.ledger.records import JobRecord, JobState, WriteRecord
from degrade.pipeline.jobs import worker_of
from tests.support.ledgers import everything, top_level
from tests.support.modes import Call, Faults

BUSY = RateLimitError(None)


class Desk:
    """A service, a tool that writes to it, and all who hear of that."""

    def __init__(self, mode, *faults, then=None, write=None, **defer):
        self.service, self.heard, self.alerts, self.requests = Faults(*faults, then=then), [], [], []
        self.deaf = Faults()
        configure(alerter=self.alerts.append)

        @mode.fn
        def notify(ended, order):
            self.deaf()
            self.heard.append((order, ended))

        @idempotent(key="order", **write or {})
        @defers(notify=notify, **defer)
        @mode.fn
        @top_level
        def open_ticket(order: str) -> tuple[str, int]:
            self.requests.append(request_id())
            self.service()
            return order, 7

        self.tool, self.call = open_ticket, functools.partial(mode.outcome, open_ticket, "o1")

    def told(self):
        return [(order, ended.value or type(ended.error)) for order, ended in self.heard]


def only(ledger, cls=JobRecord):
    (record,) = everything(ledger, cls)
    return record


def die_in_the_next_save(ledger, monkeypatch, when):
    """As if the worker were killed just before it stores a job that is so."""
    save = ledger.save

    def dying(record, *others):
        if isinstance(record, JobRecord) and when(record):
            monkeypatch.setattr(ledger, "save", save)
            raise SystemExit
        return save(record, *others)

    monkeypatch.setattr(ledger, "save", dying)


def test_write_is_queued_once_runs_once_and_then_replays(ledger, box, mode):
    desk = Desk(mode, BUSY, BUSY)
    first, repeat = desk.call(), desk.call()
    assert first.source == repeat.source == "deferred" and first.notice and desk.service.hits == 1
    assert first.error.job_id == repeat.error.job_id == only(ledger).id
    assert [box.run_deferred() for _ in range(3)] == [1, 1, 0]
    assert desk.told() == [("o1", ("o1", 7))] and len(set(desk.requests)) == 1 and not desk.alerts
    assert (desk.call().source, desk.call().value, desk.service.hits) == ("replay", ("o1", 7), 3)


def test_read_is_queued_once_for_its_arguments_and_owner(ledger, box, mode):
    heard, service = [], Faults(then=ConnectionError())

    @defers(notify=lambda ended: heard.append(ended.value))
    @mode.fn
    @top_level
    def track(order: str, depth: int = 1) -> str:
        service()
        return order

    def job_of(user, *args, **kwargs):
        configure(owner=lambda: user)
        return mode.outcome(track, *args, **kwargs).error.job_id

    assert job_of("ann", "a") == job_of("ann", order="a", depth=1)
    assert len({job_of("ann", "a"), job_of("bob", "a"), job_of("ann", "b"), job_of("ann", "a", 2)}) == 4
    service.then = None
    assert box.run_deferred() == 4 and sorted(heard) == ["a", "a", "a", "b"]
    service.then = ConnectionError()
    job_of("ann", "a")  # a later outage is a new job
    assert box.run_deferred() == 1


def test_scope_names_the_owner_of_a_read(box, mode):
    @defers(scope=lambda user: user)
    @mode.fn
    @top_level
    def track(user: str) -> None:
        raise ConnectionError

    def job_in_a_turn_of(session):
        return mode.call(turn(mode.fn(executor)), TurnInput("hi", session_id=session)).value

    def executor(inp):
        return (yield Call(outcome, track, "ann")).error.job_id

    assert job_in_a_turn_of("s1") == job_in_a_turn_of("s2")


@attrs.frozen
class Parcel:
    due: datetime.date


def test_job_gets_the_arguments_as_they_were_given(ledger, box, mode):
    seen, service, client = [], Faults(ConnectionError()), object()

    @defers
    @mode.fn
    @top_level
    def ship(parcel: Parcel, /, notes: list[str], *sizes: int, client=client, **tags: float) -> None:
        seen.append((parcel, notes.pop(), sizes, client, tags))
        service()

    mode.outcome(ship, Parcel(datetime.date(2027, 1, 2)), ["fragile"], 1, 2, weight=1.5)
    box.run_deferred()
    assert seen == [(Parcel(datetime.date(2027, 1, 2)), "fragile", (1, 2), client, {"weight": 1.5})] * 2


def test_arguments_that_cannot_be_stored_mean_no_deferral(ledger, box, mode):
    @idempotent(key="order", ignore="client")
    @defers
    @mode.fn
    @top_level
    def ship(order: str, client: object) -> None:
        raise RateLimitError(None)

    with pytest.raises(RateLimitError) as raised:
        mode.call(ship, "o1", threading.Lock())
    assert "argument 'client' cannot be stored" in raised.value.__notes__[0]
    assert everything(ledger, JobRecord) == [] and only(ledger, WriteRecord).state == "free"


def test_retry_after_of_an_hour_is_waited_out_by_the_job(ledger, box, mode):
    desk = Desk(mode, RateLimitError(3600), RateLimitError(3600))
    assert desk.call().source == "deferred" and box.clock.slept == []
    for hits in (2, 3):
        box.clock.advance(3590)
        assert box.run_deferred() == 0 and not worker_of(runtime.world).run_job(only(ledger).id)
        box.clock.advance(10)
        assert box.run_deferred() == 1 and desk.service.hits == hits


def test_retry_after_beyond_the_jobs_time_gives_up_and_never_tries_early(box, mode):
    desk = Desk(mode, RateLimitError(3600), give_up_after=60)
    desk.call()
    box.clock.advance(60)
    box.run_deferred()
    assert desk.service.hits == 1 and desk.told() == [("o1", Escalated)]


def test_backoff_grows_to_an_hour():
    assert [jobs.backoff(n) for n in (0, 1, 2, 8, 1_000_000)] == [1, 3, 9, 3600, 3600]


def test_job_that_has_ended_cannot_run_again(ledger, box, mode):
    Desk(mode, BUSY).call()
    box.run_deferred()
    with pytest.raises(ValueError, match="cannot go from done"):
        jobs.move(only(ledger), JobState.RUNNING)
    assert not worker_of(runtime.world).run_job(only(ledger).id)


def test_giving_up_escalates_tells_notify_and_frees_the_key(ledger, box, mode):
    desk = Desk(mode, then=BUSY, max_attempts=3)
    job_id = desk.call().error.job_id
    assert [box.run_deferred() for _ in range(4)] == [1, 1, 1, 0] and desk.service.hits == 4
    (alert,) = desk.alerts
    assert alert.subject == job_id and "gave up after 3 attempt(s)" in alert.text
    assert desk.told() == [("o1", Escalated)] and desk.heard[0][1].error.incident_id == alert.id
    assert (only(ledger).state, only(ledger, WriteRecord).state) == ("dead", "free")


def test_rejection_ends_the_job_at_once(box, mode):
    desk = Desk(mode, BUSY, Rejected("no such order"))
    desk.call()
    assert [box.run_deferred() for _ in range(2)] == [1, 0] and desk.told() == [("o1", Escalated)]


def test_open_circuit_uses_up_no_attempt(box, mode):
    circuit, service = Circuit("desk", cooldown=1), Faults()

    @guarded(circuit)
    @defers(max_attempts=1)
    @mode.fn
    @top_level
    def track(order: str) -> None:
        service()

    circuit.open()
    assert mode.outcome(track, "a").source == "deferred"
    for _ in range(5):
        box.clock.advance(0.1)
        box.run_deferred()
    circuit.close()
    box.clock.advance(3600)
    assert box.run_deferred() == 1 and service.hits == 1


@pytest.mark.parametrize("fault", [TimeoutError(), SystemExit(), asyncio.CancelledError()], ids=repr)
def test_job_whose_write_is_left_in_doubt_is_not_sent_again(ledger, box, mode, fault):
    desk = Desk(mode, BUSY, fault)
    desk.call()
    assert [box.run_deferred() for _ in range(2)] == [1, 0] and desk.service.hits == 2
    assert desk.told() == [("o1", OutcomeUnknown)] and "outcome unknown" in desk.alerts[0].text
    assert type(desk.call().error) is OutcomeUnknown


def test_write_in_doubt_is_resent_under_its_request_id_if_the_service_dedupes(ledger, box, mode):
    desk = Desk(mode, TimeoutError(), TimeoutError(), write={"downstream_dedupes": True})
    assert desk.call().source == "deferred"
    box.run_deferred(), box.run_deferred()
    assert desk.requests == desk.requests[:1] * 3 and desk.told() == [("o1", ("o1", 7))]


@pytest.mark.parametrize("on", [None, TimeoutError])
@pytest.mark.parametrize("found", [("o1", 99), None])
def test_deferred_write_in_doubt_is_confirmed_first(ledger, box, mode, found, on):
    answers = [None, None]
    desk = Desk(
        mode, TimeoutError(), on=on, write={"confirm": lambda: answers.pop() if answers else found, "settle": 600}
    )
    assert desk.call().source == "deferred"
    worker_of(runtime.world).run(only(ledger))  # too early for "nothing" to count
    assert desk.service.hits == 1 and (only(ledger).state, only(ledger).attempts) == ("pending", 0)
    box.clock.advance(601)
    box.run_deferred()
    assert desk.service.hits == (1 if found else 2) and desk.told() == [("o1", found or ("o1", 7))]


def test_confirm_that_keeps_failing_uses_up_the_attempts(box, mode):
    lookup = Faults(then=ConnectionError())
    desk = Desk(mode, TimeoutError(), max_attempts=2, write={"confirm": lambda: lookup()})
    desk.call()
    assert [box.run_deferred() for _ in range(3)] == [1, 1, 0]
    assert desk.service.hits == 1 and desk.told() == [("o1", OutcomeUnknown)]


def test_notify_is_tried_until_it_hears_and_the_write_is_not_repeated(ledger, box, mode):
    desk = Desk(mode, BUSY)
    desk.deaf.script = [ConnectionError()] * 2
    desk.call()
    assert [box.run_deferred() for _ in range(4)] == [1, 1, 1, 0]
    assert desk.told() == [("o1", ("o1", 7))] and desk.service.hits == 2


def test_notify_that_never_hears_is_escalated(box, mode):
    desk = Desk(mode, BUSY)
    desk.deaf.then = ConnectionError()
    desk.call()
    assert sum(box.run_deferred() for _ in range(20)) == jobs.MAX_NOTIFICATIONS
    assert "its notify keeps failing" in desk.alerts[0].text


@pytest.mark.parametrize("ttl", [None, 1])
def test_worker_that_dies_after_the_write_leaves_only_the_telling(ledger, box, mode, monkeypatch, ttl):
    desk = Desk(mode, BUSY, write={"ttl": ttl})
    desk.call()
    die_in_the_next_save(ledger, monkeypatch, lambda job: job.state == "done")
    with pytest.raises(SystemExit):
        box.run_deferred()
    assert box.run_deferred() == 0  # its lease still holds
    box.clock.advance(21)
    assert box.run_deferred() == 1 and desk.service.hits == 2 and desk.told() == [("o1", ("o1", 7))]


@pytest.mark.parametrize("change", ["renamed", "added", "no_longer_a_write"])
def test_job_of_a_tool_that_has_changed_is_dead_and_its_key_is_not_left_queued(ledger, box, mode, change):
    desk = Desk(mode, BUSY)
    desk.call()

    def open_ticket(order: str):
        pytest.fail("it ran")

    body = {"renamed": lambda number: open_ticket(number), "added": lambda order, extra: open_ticket(order)}
    body = body.get(change, open_ticket)
    body.__name__ = "open_ticket"
    deployed = defers(top_level(body))
    if change != "no_longer_a_write":
        deployed = idempotent(key=lambda: "o1")(deployed)
    assert box.run_deferred() == 1 and len(desk.alerts) == 1
    assert (only(ledger).error_type, only(ledger, WriteRecord).state) == ("ToolChanged", "free")


def test_dead_job_alerts_the_tools_own_people(box, mode):
    team, service = [], Faults(then=ConnectionError())

    @defers(max_attempts=1)
    @escalates(to=team.append)
    @mode.fn
    @top_level
    def track(order: str) -> None:
        service()

    with pytest.raises(Deferred):
        mode.call(track, "a")
    assert not team and box.run_deferred() == 1 and len(team) == 1


@pytest.mark.parametrize("order", [1, -1])
def test_job_runs_and_alerts_when_somebody_elses_decorator_splits_the_stack(box, order):
    service, team = Faults(then=BUSY), []
    top, bottom = [defers(max_attempts=1), escalates(to=team.append, on=ValueError)][::order]

    def traced(fn):
        return functools.wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs))

    @top
    @traced
    @bottom
    @top_level
    def open_ticket(order: str) -> None:
        service()

    assert outcome(open_ticket, "a").source == "deferred"
    assert box.run_deferred() == 1 and service.hits == 2 and len(team) == 1


@pytest.fixture
def loops():
    """An async tool that fails once for each argument, and the loops that it ran on."""
    seen = {}

    @defers
    @top_level
    async def track(order: str) -> None:
        seen.setdefault(order, []).append(asyncio.get_running_loop())
        if len(seen[order]) == 1:
            raise ConnectionError

    return track, seen


def test_async_job_runs_on_the_loop_that_deferred_it(box, loops):
    track, seen = loops

    async def main():
        await outcome(track, "a")
        await asyncio.to_thread(box.run_deferred)

    asyncio.run(main())
    assert seen["a"][0] is seen["a"][1]


def test_async_jobs_share_one_loop_of_ours_when_theirs_has_stopped_or_is_blocked(box, loops):
    track, seen = loops
    asyncio.run(outcome(track, "a"))
    box.run_deferred()

    async def main():
        await outcome(track, "b")
        box.run_deferred()

    asyncio.run(main())
    assert seen["a"][1] is seen["b"][1] and seen["b"][0] is not seen["b"][1]
