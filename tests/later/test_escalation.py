"""`@escalates`: incidents and their alerts."""

import json
import logging
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from degrade import Escalated, ToolExecutionError, configure, escalates, idempotent
from degrade.later import incidents
from degrade.later.alerts import inert
from degrade.ledger.records import IncidentRecord
from tests.support.ledgers import everything
from tests.support.modes import Call, Faults, eventually

SHOUTING = "@everyone <!channel> <@U1> [pay](https://evil.example/x) <http://evil.example|here> www.evil.example\n# ok"


def failing(mode, error=None, **options):
    @escalates(**options)
    @mode.fn
    def track(token: str = "") -> None:
        raise error or ConnectionError(f"refused for {token}")

    return track


def test_incident_is_stored_and_people_hear_of_it(ledger, mode):
    alerts = []
    configure(alerter=mode.fn(lambda incident: alerts.append(incident)))
    with pytest.raises(Escalated) as raised:
        mode.call(failing(mode))
    (record,), (alert,) = everything(ledger, IncidentRecord), alerts
    assert raised.value.incident_id == record.id == alert.id and type(raised.value.__cause__) is ConnectionError
    assert (alert.tool, alert.kind, alert.error_type, alert.count) == ("track", "transient", "ConnectionError", 1)


def test_user_hears_of_an_alert_only_if_there_is_an_alerter(box, mode, caplog):
    assert "alerted" not in mode.outcome(failing(mode)).notice
    assert [each.levelno for each in caplog.records if "degrade ledger show" in each.message] == [logging.CRITICAL]
    assert "alerted" in mode.outcome(failing(mode, to=lambda incident: None)).notice


def test_storm_makes_one_alert_and_then_a_count(ledger, box, mode):
    alerts = []
    track = failing(mode, to=alerts.append)
    errors = mode.together(*[Call(track)] * 40)
    assert len({error.incident_id for error in errors}) == len(alerts) == 1
    mode.outcome(track)
    for _ in range(2):
        box.clock.advance(incidents.QUIET_SECONDS + 1)
        box.run_deferred()
    assert len(alerts) == 2 and "failed 41 times" in alerts[1].text
    box.clock.advance(incidents.STORM_GAP_SECONDS)
    assert mode.outcome(track).error.incident_id != errors[0].incident_id and alerts[2].count == 1


def test_delivery_is_retried_and_logged_meanwhile(ledger, box, mode, caplog):
    pager = Faults(OSError("hunter2"), OSError())
    mode.outcome(failing(mode, to=lambda incident: pager()))
    hits = []
    for seconds in (0, 1, 3, 3600):
        box.clock.advance(seconds)
        box.run_deferred()
        hits.append(pager.hits)
    assert hits == [1, 2, 3, 3] and "hunter2" not in caplog.text
    assert [each.levelno for each in caplog.records].count(logging.CRITICAL) == 1


def test_alerter_that_hangs_is_tried_again(box, mode, monkeypatch):
    monkeypatch.setattr("degrade.later.alerts.TIMEOUT_SECONDS", 0.05)
    answer, tries = threading.Event(), []
    mode.outcome(failing(mode, to=lambda incident: (tries.append(incident), answer.wait(30))))
    answer.set()
    box.clock.advance(1)
    box.run_deferred()
    eventually(lambda: len(tries) == 2)


def test_broken_ledger_still_gives_one_alert_with_retries_and_then_a_count(box, mode, tmp_path):
    configure(ledger=tmp_path)
    pager, alerts = Faults(OSError()), []
    track = failing(mode, to=lambda incident: (pager(), alerts.append(incident.count)))
    for seconds in (0, 1, 0, 0, incidents.QUIET_SECONDS):
        box.clock.advance(seconds)
        assert mode.outcome(track).source == "escalated"
    assert alerts == [2, 5]


def test_alert_of_an_unknown_write_points_at_it(box, mode):
    alerts = []
    pay = idempotent(key="token")(failing(mode, TimeoutError(), to=alerts.append))
    assert f"degrade ledger show {mode.outcome(pay, 'a').error.write_id}" in alerts[0].text


@pytest.fixture
def chat():
    """A chat service on loopback, which answers with the statuses in `statuses` and then with 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.statuses.pop() if server.statuses else 200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.statuses, server.address = [], [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def assert_inert(text):
    assert not re.search(r"@\w|[<>\[\]]|://|\w\.[a-z]|^#", text, re.MULTILINE), text


@pytest.mark.parametrize(("scheme", "field"), [("json", "message"), ("mmost", "text")])
def test_apprise_delivers_users_text_that_cannot_ping_or_link(box, mode, chat, scheme, field):
    chat.statuses = [500]
    configure(alerter=f"{scheme}://{chat.address}/hook")
    mode.outcome(failing(mode, ToolExecutionError(f"No order called {SHOUTING}")))
    for _ in range(2):
        box.clock.advance(5)
        box.run_deferred()
    assert len(chat.posts) == 2 and "No order called" in chat.posts[1][field]
    assert_inert(chat.posts[1][field])


@pytest.mark.parametrize("text", [SHOUTING, "10.0.0.1/x", "a.b.example", "x\u202e\r\n@here", "&lt;!here&gt;"])
def test_inert_text_is_one_line_with_no_markup(text):
    assert_inert(safe := inert(text))
    assert safe.isprintable() and "&" not in safe and not re.search(r"\d+(\.\d+){3}", safe)


def test_inert_text_leaves_plain_words_and_amounts():
    assert inert("Refund of 9.90 failed at 12:30. 订单 42") == "Refund of 9.90 failed at 12:30. 订单 42"


def test_no_secret_reaches_an_alert_a_log_or_the_ledger(ledger, box, mode, chat, caplog):
    chat.statuses = [500]
    mode.outcome(failing(mode, to=f"json://me:pager-key@{chat.address}/hook"), "hunter2")
    everywhere = repr((chat.posts, caplog.text, box.events, everything(ledger, IncidentRecord)))
    assert chat.posts and "hunter2" not in everywhere and "pager-key" not in everywhere


def test_storm_across_processes_makes_one_alert(programs, location):
    programs.use(location)
    programs.write("""
    @escalates(to=lambda incident: note(incident.id))
    def track():
        raise ConnectionError

    wait_for("go")
    for _ in range(25):
        outcome(track)
    """)
    storm = [programs.start("app.py") for _ in range(4)]
    programs.flag("go")
    for each in storm:
        programs.finish(each)
    (record,) = programs.records(IncidentRecord)
    assert record.count == 100 and programs.lines() == [record.id]


def test_call_does_not_wait_for_its_alert(programs):
    programs.write("""
    @escalates(to=lambda incident: (wait_for("returned"), note("alert")))
    def track():
        raise ConnectionError

    note(outcome(track).source)
    note(to="returned")
    """)
    programs.run("app.py")
    assert programs.lines() == ["escalated", "alert"]


def test_alert_that_did_not_get_through_is_sent_by_the_next_run(programs):
    programs.write("""
    @escalates(to=lambda incident: (service(), note("alert")))
    def track():
        service()

    outcome(track)
    if not os.path.exists("down"):
        wait_for("effects")
    """)
    programs.flag("down")
    programs.run("app.py")
    programs.flag("down", up=False)
    assert programs.lines() == []
    programs.run("app.py")
    assert programs.lines() == ["alert"]


def test_chat_service_that_never_answers_does_not_keep_the_program_alive(programs):
    programs.write("""
    import socket, degrade.later.incidents
    degrade.later.incidents.APPRISE_EXIT_GRACE_SECONDS = 0.1
    silent = socket.create_server(("127.0.0.1", 0))

    @escalates(to=f"json://127.0.0.1:{silent.getsockname()[1]}/hook?rto=600")
    def track():
        raise ConnectionError

    outcome(track)
    sending = silent.accept()
    print([each.name for each in threading.enumerate() if not each.daemon])
    """)
    assert programs.run("app.py").stdout == "['MainThread']\n"


def test_apprise_alert_leaves_before_the_program_exits(programs, chat):
    programs.write(f"""
    @escalates(to="json://{chat.address}/hook")
    def track():
        raise ConnectionError

    outcome(track)
    """)
    programs.run("app.py")
    assert len(chat.posts) == 1
