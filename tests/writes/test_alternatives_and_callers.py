"""A write among other tools: its alternatives, its `confirm`, and the tools that call it."""

import pytest

import degrade
from degrade import RateLimitError, degrades_to, idempotent
from degrade.core.world import runtime
from degrade.ledger.opening import ledger_of
from degrade.ledger.records import WriteRecord
from tests.support.ledgers import everything
from tests.support.modes import Call, Faults

BUSY = RateLimitError(None)


def write(mode, name, *faults, **options):
    service = Faults(*faults)
    return idempotent(key="order", name=name, **options)(mode.fn(lambda order: service() or name)), service


def test_key_still_holds_when_that_of_the_alternative_that_took_it_has_expired(mode, box):
    backup, _ = write(mode, "backup", TimeoutError(), ttl=60, downstream_dedupes=True)
    main, service = write(mode, "main", BUSY)
    pay = degrades_to(backup)(main)
    assert not mode.outcome(pay, "a").ok and mode.call(backup, "a") == "backup"
    box.clock.advance(61)
    assert mode.outcome(pay, "a").source == "replay" and service.hits == 1


def test_alternative_that_refused_is_among_the_failures_and_the_next_one_runs(mode, box):
    (first, _), (second, _), (main, _) = write(mode, "first", BUSY), write(mode, "second"), write(mode, "main", BUSY)
    result = mode.outcome(degrades_to(first)(degrades_to(second)(main)), "a")
    assert result.value == "second" and [failure.maybe_applied for failure in result.failures] == [False, False]


def test_result_ends_the_doubt(mode, box):
    pay, _ = write(mode, "pay", TimeoutError(), downstream_dedupes=True)
    mode.outcome(pay, "a"), mode.call(pay, "a")
    assert [(each.state, each.doubt) for each in everything(ledger_of(runtime.world), WriteRecord)] == [("done", False)]


def test_control_flow_in_confirm_passes_through_and_leaves_the_write_unknown(mode, box):
    lookup = Faults(KeyboardInterrupt(), ConnectionError())
    pay, service = write(mode, "pay", TimeoutError(), confirm=lambda: lookup())
    with pytest.raises(KeyboardInterrupt):
        mode.call(pay, "a")
    assert type(mode.outcome(pay, "a").error) is degrade.OutcomeUnknown and service.hits == 1


def test_conflict_that_a_caller_wraps_in_its_own_error_still_ends_its_pipeline(mode, box):
    pay = idempotent(key="order")(mode.fn(lambda order, cents: None))
    mode.call(pay, "a", 1)

    @degrade.defaults_to("paid")
    @mode.fn
    def checkout():
        try:
            yield Call(pay, "a", 2)
        except degrade.WriteConflict as error:
            raise ConnectionError from error

    assert mode.outcome(checkout).source == "failed"


def test_key_is_free_when_the_write_and_its_alternative_have_both_refused(mode, box):
    (backup, _), (main, _) = write(mode, "backup", BUSY), write(mode, "main", BUSY)
    assert not mode.outcome(degrades_to(backup)(main), "a").ok
    assert [each.state for each in everything(ledger_of(runtime.world), WriteRecord)] == ["free", "free"]
    assert mode.call(backup, "a") == "backup" and mode.call(main, "a") == "main"


def test_what_confirm_finds_is_the_result_of_a_tool_with_no_annotation(mode, box):
    pay, _ = write(mode, "pay", TimeoutError(), confirm=lambda: "receipt")
    assert mode.call(pay, "a") == "receipt"
