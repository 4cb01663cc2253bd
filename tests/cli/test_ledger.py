"""`degrade ledger`, on both databases."""

import datetime
import json
import re
import shlex
import sqlite3

import attrs
import pytest

from degrade import (
    AlreadyDone,
    FallbackPolicy,
    OutcomeUnknown,
    RateLimitError,
    ToolExecutionError,
    TurnFailed,
    TurnInput,
    defers,
    degrades_to,
    escalates,
    idempotent,
    irreversible,
    outcome,
    turn,
)
from degrade.cli import main
from degrade.ledger.holders import new_holder
from degrade.ledger.records import JobRecord, TurnRecord, WriteRecord
from tests.support.ledgers import a_write, command, everything, ledger, top_level
from tests.support.modes import Faults
from tests.support.servers import location, postgres

__all__ = ["command", "ledger", "location", "postgres"]

BUSY = RateLimitError(None)
DEAD = {"holder": "another-machine:1:1:token", "lease_until": 1.0}


@attrs.frozen
class Receipt:
    number: int
    on: datetime.date


RECEIPT = Receipt(1, datetime.date(2027, 1, 2))


def paying(*faults, **options):
    service = Faults(*faults)

    @idempotent(key="order", **options)
    def pay(order: str) -> Receipt:
        service()
        return RECEIPT

    return pay, service


@pytest.fixture
def queued(ledger, box):
    """Queues a write whose job will meet these faults, and gives the job its one try."""

    def queue(*faults, run=True, **options):
        service, heard = Faults(BUSY, *faults), []

        @idempotent(key="order", **options)
        @defers(max_attempts=1, notify=lambda ended: heard.append(ended.value or type(ended.error).__name__))
        @top_level
        def open_ticket(order: str) -> str:
            service()
            return "T-1"

        queue.tool, queue.service, queue.heard = open_ticket, service, heard
        job_id = outcome(open_ticket, "o1").error.job_id
        if run:
            box.run_deferred()
        return job_id, ledger.get(JobRecord, job_id).write_id

    return queue


def a_turn(ledger, **fields):
    defaults = {"id": a_write().id, "tool": "answer", "turn_id": "t", "created_at": 1.0, "updated_at": 1.0}
    return ledger.save(TurnRecord(**defaults | fields))


def states(items):
    return sorted(f"{each['kind']} {each['state']}" for each in items)


def test_command_in_the_error_works_as_printed(ledger, location, monkeypatch):
    monkeypatch.setenv("DEGRADE_LEDGER", location if "://" in location else "another.db")
    pay, service = paying(TimeoutError(), TimeoutError())
    for order, choice in [("a", 0), ("b", 1)]:
        message = str(outcome(pay, order).error)
        assert "s3cret" not in message
        assert main(shlex.split(re.findall("`degrade (.*?)`", message)[choice])) == 0
    assert type(outcome(pay, "a").error) is AlreadyDone and pay("b") == RECEIPT and service.hits == 3


def test_result_that_a_person_gives_replays_as_the_declared_type(command):
    pay, service = paying(TimeoutError())
    write_id = outcome(pay, "a").error.write_id
    assert "takes JSON" in command("resolve", write_id, "--applied", "--result", "T-1")
    assert "goes with --applied" in command("resolve", write_id, "--not-applied", "--result", "1")
    assert "pass --applied or --not-applied" in command("resolve", write_id)
    command("resolve", write_id[:6], "--applied", "--result", '{"number": 9, "on": "2027-01-02"}')
    assert pay("a") == attrs.evolve(RECEIPT, number=9) and service.hits == 1
    assert "nothing to settle" in command("resolve", write_id, "--not-applied")


def test_mistyped_result_is_replaced_only_by_force(command):
    pay, service = paying(TimeoutError())
    write_id = outcome(pay, "a").error.write_id
    command("resolve", write_id, "--applied", "--result", '"R-9"')
    assert type(outcome(pay, "a").error) is AlreadyDone
    mended = "resolve", write_id, "--applied", "--result", '{"number": 9, "on": "2027-01-02"}'
    assert "--force" in command(*mended)
    command(*mended, "--force")
    assert pay("a").number == 9 and service.hits == 1


def test_tool_name_that_is_not_text_matches_nothing(ledger, command):
    ledger.save(a_write())
    assert command("list", "--all", "--tool", "pay\udcff") == []


def test_list_shows_what_needs_a_person_and_each_can_be_settled(ledger, command, queued):
    queued(BUSY)
    for state in ("unknown", "undo_failed", "done", "free", "undone"):
        ledger.save(a_write(state=state))
    for holder in (DEAD, {"holder": new_holder()}):
        ledger.save(a_write(state="running", **holder), a_write(state="undoing", **holder))
        a_turn(ledger, state="running", **holder)
    a_turn(ledger, state="paused")
    listed = command("list")
    assert (
        states(listed)
        == ["incident open", "job dead", "turn abandoned"] + ["write undo_failed"] * 2 + ["write unknown"] * 2
    )
    for each in listed:
        assert isinstance(command("resolve", each["id"], *["--applied"] * (each["kind"] == "write")), list)
    assert command("list") == []


def test_filters_show_the_rest(ledger, command, box):
    for tool, state in [("shop.pay", "done"), ("shop.prepay", "done"), ("pay", "free")]:
        box.clock.advance(1)
        ledger.save(a_write(tool=tool, state=state))
    ledger.save(a_write(tool="x", state="running", **DEAD))
    a_turn(ledger, state="ended")

    def tools(*words):
        return [each["tool"] for each in command("list", *words)]

    assert tools("--state", "done", "--state", "free") == ["pay", "shop.prepay", "shop.pay"]
    assert tools("--all", "--tool", "pay") == ["pay", "shop.pay"] and tools("--all", "--tool", "%") == []
    assert tools("--all", "--kind", "turn") == ["answer"] and tools("--state", "running") == []
    assert tools("--state", "done", "--limit", "1") == ["shop.prepay"] and len(tools("--all")) == 5


def test_id_must_name_one_record(ledger, command):
    ledger.save(a_write(id="ab" + "0" * 30), a_write(id="ab" + "f" * 30))
    assert command("show", "abf")["id"] == "ab" + "f" * 30
    assert "More than one id" in command("show", "ab") and "has no record" in command("show", "ac")
    assert "is not an id" in command("show", "%") and "is not an id" in command("show", "")


def test_show_gives_stored_values_and_related_records_and_list_gives_no_values(command, queued):
    job_id, write_id = queued()
    shown = command("show", job_id)
    assert (shown["arguments"], shown["result"]) == ({"order": "o1"}, "T-1")
    assert [each["id"] for each in shown["related"]] == [write_id]
    assert "T-1" not in json.dumps(command("list", "--all"))


def test_tables_print_users_text_as_text_and_say_what_to_do(ledger, location, capsys):
    record = ledger.save(a_write(state="unknown", key="[red]\x1b[2J", expires_at=1e300))
    assert (
        main(["ledger", "list", "--ledger", location]) == main(["ledger", "show", record.id, "--ledger", location]) == 0
    )
    out = capsys.readouterr().out
    assert out.count("[red]\\x1b[2J") == 2 and f"degrade ledger resolve {record.id} --ledger" in out


@pytest.mark.parametrize("words", [["list"], ["show", "ab"], ["resolve", "ab"], ["retry", "ab"], ["prune"]])
def test_ledger_that_does_not_exist_is_not_created(command, ledger, words):
    for _ in range(2):
        assert "There is no ledger in" in command(*words)


def test_default_ledger_and_other_peoples_databases_are_left_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["ledger", "list"]) == 2 and ".degrade/ledger.db" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
    sqlite3.connect("shop.db").execute("CREATE TABLE orders (id)").connection.close()
    before = (tmp_path / "shop.db").read_bytes()
    monkeypatch.setenv("DEGRADE_LEDGER", "shop.db")
    assert main(["ledger", "list"]) == 2 and (tmp_path / "shop.db").read_bytes() == before


def test_what_may_still_be_running_is_settled_only_by_force(ledger, command, queued):
    job_id, _ = queued(run=False)
    ledger.amend(JobRecord, job_id, lambda job: attrs.evolve(job, state="running", holder=new_holder()))
    straggler = ledger.save(a_write(state="unknown", holder=new_holder()))
    live = a_turn(ledger, state="running", holder=new_holder())
    assert "is running" in command("retry", job_id)
    for words in ([job_id], [straggler.id, "--not-applied"], [live.id]):
        assert "may still be running" in command("resolve", *words)
        assert isinstance(command("resolve", *words, "--force"), list)


def test_failed_undo_that_was_done_by_hand_frees_the_key(command):
    pay, service = paying(undo=lambda receipt: 1 / 0)

    @turn(FallbackPolicy(max_attempts=1, enable_graceful_degradation=False))
    def answer(inp):
        pay("a")
        raise ValueError

    with pytest.raises(TurnFailed):
        answer(TurnInput("hi"))
    (failed,) = command("list")
    assert states(command("resolve", failed["id"], "--not-applied")) == ["write undone"]
    assert pay("a") == RECEIPT and service.hits == 2


def test_write_that_an_alternative_took_is_settled_through_either_id(ledger, command):
    backup, _ = paying(TimeoutError(), name="backup")
    pay = degrades_to(backup)(paying(BUSY)[0])
    assert type(outcome(pay, "a").error) is OutcomeUnknown and states(command("list")) == ["write unknown"]
    (outer,) = command("list", "--state", "delegated")
    command("resolve", outer["id"], "--applied", "--result", '{"number": 1, "on": "2027-01-02"}')
    assert pay("a") == backup("a") == RECEIPT


def test_retry_runs_a_dead_job_again(command, queued, box):
    job_id, _ = queued(BUSY)
    box.clock.advance(10 * 86400)
    assert states(command("retry", job_id)) == ["job pending", "write queued"]
    assert outcome(queued.tool, "o1").source == "deferred"
    assert box.run_deferred() == 1 and queued.heard == ["Escalated", "T-1"]
    assert "already done" in command("retry", job_id)


@pytest.mark.parametrize("dedupes", [False, True])
def test_retry_never_repeats_a_write_in_doubt(command, queued, box, dedupes):
    job_id, write_id = queued(TimeoutError(), downstream_dedupes=dedupes)
    for words in (["retry", job_id], ["retry", write_id], ["resolve", job_id]):
        assert "may have taken effect" in command(*words)
    assert states(command("resolve", write_id, "--not-applied")) == ["job dead", "write free"]
    assert box.run_deferred() == 0
    command("retry", write_id)
    assert box.run_deferred() == 1 and queued.heard == ["OutcomeUnknown", "T-1"] and queued.service.hits == 3


def test_retry_is_refused_once_a_later_call_has_done_the_write(command, queued):
    job_id, _ = queued(BUSY)
    queued.tool("o1")
    assert "A later call has taken the key" in command("retry", job_id)
    assert states(command("resolve", job_id)) == ["job dropped"] and outcome(queued.tool, "o1").source == "replay"


@pytest.mark.parametrize("run", [True, False], ids=["dead", "waiting"])
def test_applied_write_finishes_its_job_and_notify_hears(command, queued, box, run):
    _, write_id = queued(TimeoutError(), run=run)
    hits = queued.service.hits
    assert states(command("resolve", write_id, "--applied", "--result", '"T-9"')) == ["job done", "write done"]
    box.run_deferred()
    assert queued.heard[-1] == queued.tool("o1") == "T-9" and queued.service.hits == hits


def test_write_of_a_killed_worker_that_was_not_applied_goes_back_to_its_job(ledger, command, queued, box):
    job_id, write_id = queued(run=False)
    ledger.amend(WriteRecord, write_id, lambda write: attrs.evolve(write, state="running", **DEAD))
    assert states(command("resolve", job_id, "--not-applied")) == ["job pending", "write queued"]
    assert box.run_deferred() == 1 and queued.heard == ["T-1"]


def test_dropped_job_frees_its_key_and_notify_hears(command, queued, box):
    job_id, _ = queued(run=False)
    assert states(command("resolve", job_id)) == ["job dropped", "write free"]
    box.run_deferred()
    assert queued.heard == [ToolExecutionError.__name__] and queued.service.hits == 1


def test_resolved_incident_alerts_no_more_and_the_next_failure_opens_another(command, box):
    alerts = []
    track = escalates(to=alerts.append)(lambda: 1 / 0)
    first, _ = outcome(track).error.incident_id, outcome(track)
    assert "not a write" in command("resolve", first, "--applied") and "Only a deferred job" in command("retry", first)
    command("resolve", first)
    box.clock.advance(600)
    box.run_deferred()
    assert len(alerts) == 1 and outcome(track).error.incident_id != first and len(alerts) == 2


def kept(ledger, command, box):
    box.clock.advance(31 * 86400)
    command("prune")
    return {record.key for record in everything(ledger, WriteRecord)}


def test_prune_never_frees_a_key_that_holds(ledger, command, box):
    holding = {state: {"state": state} for state in ("done", "unknown", "queued", "undo_failed", "running", "undoing")}
    holding["later"] = {"expires_at": ledger.now() + 40 * 86400}
    spent = {"free": {"state": "free"}, "undone": {"state": "undone"}, "expired": {"expires_at": ledger.now() + 60}}
    for key, fields in (holding | spent).items():
        ledger.save(a_write(key=key, **fields))
    assert command("prune")["write"] == 0  # none is old enough
    assert kept(ledger, command, box) == set(holding)


def test_prune_keeps_what_a_link_points_at_for_as_long_as_the_link(ledger, command, box):
    for name, outer, inner in [
        ("holds", {"state": "delegated"}, {"expires_at": 1.0}),
        ("spent", {"expires_at": 1.0}, {"expires_at": 1.0}),
        ("freed", {"state": "delegated"}, {"state": "free"}),
    ]:
        ledger.save(a_write(key=name, via=ledger.save(a_write(key=f"via {name}", **inner)).id, **outer))
    assert kept(ledger, command, box) == {"holds", "via holds"}


def test_prune_keeps_a_dead_job_and_its_write_until_they_are_settled(ledger, command, queued, box):
    queued(BUSY)
    assert kept(ledger, command, box) == {"'o1'"} and states(command("list")) == ["incident open", "job dead"]
    for each in command("list"):
        command("resolve", each["id"])
    assert command("prune", "--older-than", "0s") == {"write": 1, "job": 1, "turn": 0, "incident": 1}


def test_prune_keeps_a_job_whose_notify_is_owed(ledger, command, queued, box):
    job_id, _ = queued(run=False, ttl=1)
    command("resolve", job_id, "--applied", "--result", '"T-9"')
    assert kept(ledger, command, box) == {"'o1'"} and box.run_deferred() == 1 and queued.heard == ["T-9"]


def test_prune_keeps_what_a_rerun_of_a_turn_needs(ledger, command, box):
    sent, (brief, _) = [], paying(ttl=1)
    send_sms = irreversible(lambda text: sent.append(text))

    @turn
    def answer(inp):
        brief(inp.turn_id)
        return inp.user_message and outcome(send_sms, inp.user_message).source

    answer(TurnInput("hello", session_id="s", turn_id="sends")), answer(TurnInput("", turn_id="quiet"))
    ledger.save(a_write(key="paused", expires_at=1.0, turn=a_turn(ledger, state="paused").id))
    assert kept(ledger, command, box) == {"'sends'", "", "paused"}
    assert {record.turn_id for record in everything(ledger, TurnRecord)} == {"sends", "t"}
    assert answer(TurnInput("hello again", session_id="s", turn_id="sends")).value == "failed" and sent == ["hello"]


def test_prune_works_in_batches(ledger, command, monkeypatch):
    ledger.save(*[a_write(state="free") for _ in range(25)])
    sizes, delete = [], type(ledger).delete
    monkeypatch.setattr("degrade.later.pruning.BATCH", 10)
    monkeypatch.setattr(type(ledger), "delete", lambda self, batch: (sizes.append(len(batch)), delete(self, batch))[1])
    assert command("prune", "--older-than", "0s")["write"] == 25 and sizes == [10, 10, 5]


@pytest.mark.parametrize("words", [["prune", "--older-than", "30"], ["list", "--limit", "0"], ["list", "--state", "x"]])
def test_bad_options_are_named(words, capsys):
    with pytest.raises(SystemExit):
        main(["ledger", *words])
    assert f"argument {words[1]}" in capsys.readouterr().err
