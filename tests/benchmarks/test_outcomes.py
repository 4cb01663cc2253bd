import json
from types import SimpleNamespace

import pytest

from benchmarks.outcomes import __main__ as command
from benchmarks.outcomes.contenders import Reply
from benchmarks.outcomes.scoring import CONTENDERS, check_healthy, play, score
from benchmarks.outcomes.shop import HEALTHY, MIXES, READ, Mix, Shop, customers
from benchmarks.outcomes.simulation import Simulation

PER_CALL = ["tenacity around each call", "LangChain middleware"]
PROTECTED = [name for name in CONTENDERS if name != "no protection"]


@pytest.mark.parametrize("contender", CONTENDERS)
def test_each_contender_serves_a_healthy_turn(contender):
    check_healthy(contender, dedupes=False)


def test_a_contender_that_is_set_up_wrong_is_refused(monkeypatch):
    monkeypatch.setattr("benchmarks.outcomes.contenders.send", lambda *_: "OK: done")
    with pytest.raises(AssertionError, match="set up wrong"):
        check_healthy("no protection", dedupes=False)


@pytest.mark.parametrize(
    ("reply", "effects", "expected"),
    [
        (Reply(True, {READ: "done", "refund": "done"}), 1, {"answered": 1}),
        (Reply(True, {READ: "done", "refund": "done"}), 3, {"answered": 1, "repeated": 2}),
        (Reply(True, {READ: "done", "refund": "queued"}), 1, {"answered": 1, "queued": 1}),
        (Reply(True, {READ: "done", "refund": "queued"}), 0, {"partly": 1}),
        (Reply(True, {READ: "done", "refund": "done"}), 0, {"partly": 1}),
        (Reply(True, {READ: "failed", "refund": "done"}), 1, {"partly": 1}),
        (Reply(True, {READ: "done", "refund": "uncertain"}), 1, {"partly": 1}),
        (Reply(True, {READ: "done", "refund": "failed"}), 1, {"partly": 1, "untold": 1}),
        (Reply(False), 1, {"template": 1, "untold": 1}),
        (Reply(False, {"refund": "done"}), 1, {"template": 1}),
    ],
)
def test_a_turn_is_counted_as_the_columns_are_defined(reply, effects, expected):
    shop = Shop(SimpleNamespace(now=float, sleep=float), [(READ, "refund")], HEALTHY, False, 0)
    for _ in range(effects):
        shop.write("refund", 0, "key")
    found = score(shop, {0: reply}, [1.0])
    columns = "answered", "partly", "template", "queued", "repeated", "untold"
    assert {name: getattr(found, name) for name in columns if getattr(found, name)} == expected


def test_activities_overlap_in_simulated_time(box):
    time, seen = Simulation(box.clock), []
    for at, wait in (0, 500), (100, 50):
        time.start(at, lambda at=at, wait=wait: (time.sleep(wait), seen.append((at, time.now()))))
    time.run()
    assert seen == [(100, 150), (0, 500)]


@pytest.mark.parametrize("contender", PROTECTED)
def test_all_have_the_same_backups(contender):
    mix = Mix("", down=((READ, 0, 1000), ("model", 0, 1000)))
    assert play(contender, [(READ,)], mix, False, 0).answered == 1


@pytest.mark.parametrize("contender", PROTECTED)
def test_all_honour_retry_after(contender, monkeypatch):
    build = Shop.__init__

    def limited(shop, *args):
        build(shop, *args)
        shop._periods["refund"].append((0, 20, 429))

    monkeypatch.setattr(Shop, "__init__", limited)
    found = play(contender, [("refund",)], HEALTHY, False, 0)
    assert (found.answered, found.load) == (1, 1) and found.p50 > 20


def test_all_meet_the_same_lost_responses_and_differ_in_what_they_make_of_them():
    def run(contender, dedupes):
        return play(contender, [("refund",)] * 30, MIXES["lost responses"], dedupes, 0)

    eager, other = (run(name, False) for name in PER_CALL)
    assert eager.repeated == other.repeated > 0 and eager.requests == other.requests
    careful = [run(name, False) for name in ("degrade", *(f"{name}, cautious" for name in PER_CALL))]
    assert len({(each.partly, each.repeated, each.untold) for each in careful}) == 1
    assert careful[0].partly > 0 == careful[0].repeated
    assert [run(name, True).repeated for name in ("degrade", "tenacity around the turn", *PER_CALL)] == [0] * 4


def test_a_write_under_a_template_is_untold_unless_a_notice_tells_of_it():
    mix = Mix("", down=(("model", 0.85, 1000), ("backup model", 0, 1000)))  # from just after the first request
    for name in CONTENDERS:
        found = play(name, [("refund",)], mix, False, 0)
        assert (found.template, found.untold) == (1, name != "degrade")


def test_a_queued_write_counts_once_it_has_run():
    found = play("degrade", [("create_ticket",)], Mix("", down=(("create_ticket", 0, 60),)), True, 0)
    assert (found.answered, found.queued, found.repeated) == (1, 1, 0)
    assert found.load > 3  # the job's tries count too


def test_the_command_prints_tables_and_writes_json(tmp_path, capsys, monkeypatch):
    from concurrent.futures import ThreadPoolExecutor

    monkeypatch.setattr(command, "ProcessPoolExecutor", lambda _: ThreadPoolExecutor(1))  # no fork inside pytest
    command.main(["--turns", "2", "--json", str(tmp_path / "out.json")])
    printed, rows = capsys.readouterr().out, json.loads((tmp_path / "out.json").read_text())["rows"]
    assert "simulated time" in printed and "### Targets" in printed
    assert len(rows) == len(MIXES) * 12
    assert all(row["answered"] + row["partly"] + row["template"] == len(customers(2, 0)) for row in rows)
