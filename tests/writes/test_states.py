import attrs
import pytest

from degrade.ledger.records import WriteRecord
from degrade.ledger.records import WriteState as S
from degrade.writes import states

RECORD = WriteRecord(
    id="1", tool="t", state=S.RUNNING, created_at=0, updated_at=0, key="k", owner=None, fingerprint="", request_id="old"
)


def record(**changes):
    return attrs.evolve(RECORD, **changes)


def test_every_state_has_its_moves_and_others_are_refused():
    assert set(states.MOVES) == set(S)
    for start, end in [(S.DONE, S.FREE), (S.UNKNOWN, S.UNDONE), (S.FREE, S.DONE), (S.UNDOING, S.RUNNING)]:
        with pytest.raises(ValueError, match="cannot go"):
            states.move(record(state=start), end)


@pytest.mark.parametrize(
    ("changes", "held", "means"),
    [
        ({}, True, S.RUNNING),
        ({}, False, S.UNKNOWN),
        ({"via": "2"}, False, S.DELEGATED),
        ({"state": S.UNDOING}, True, S.UNDOING),
        ({"state": S.UNDOING}, False, S.UNDO_FAILED),
        ({"state": S.DONE}, False, S.DONE),
        ({"state": S.DONE, "expires_at": 100}, False, S.FREE),
        ({"state": S.DONE, "expires_at": 101}, False, S.DONE),
        ({"state": S.UNKNOWN, "expires_at": 1}, False, S.UNKNOWN),
    ],
)
def test_what_a_stored_state_means(changes, held, means):
    assert states.standing(record(**changes), 100, held) is means


@pytest.mark.parametrize(("lease_until", "held", "ended_at"), [(90, False, 90), (120, False, 100), (90, True, 100)])
def test_taking_over_keeps_the_doubt_and_the_request_id(lease_until, held, ended_at):
    found, wanted = record(holder="gone", lease_until=lease_until, turn="a"), record(holder="me", request_id="new")
    taken = states.taken(found, S.UNKNOWN, wanted, 100, held)
    assert (taken.doubt, taken.request_id, taken.holder, taken.ended_at) == (True, "old", "me", ended_at)
    assert taken.given


@pytest.mark.parametrize("state", [S.RUNNING, S.UNKNOWN, S.QUEUED, S.DELEGATED])
def test_a_freed_record_keeps_no_doubt_holder_or_link(state):
    freed = states.freed(record(state=state, doubt=True, holder="me", via="2", ended_at=5))
    assert (freed.state, freed.doubt, freed.holder, freed.via, freed.ended_at) == (S.FREE, False, None, None, None)
