from html.parser import HTMLParser

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from degrade.core.events import Step
from degrade.traces import words
from degrade.traces.format import Line, Moment, Seconds
from degrade.traces.page import render
from degrade.traces.report import Report
from degrade.traces.statistics import Statistics
from degrade.traces.timeline import Timeline
from tests.traces.script import DOWN, Script, limited

MARKUP = """"'><script>alert(1)</script><img src=x onerror=alert(1)>&amp;"""


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(render(report))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def trace(name):
    script = Script()
    failure = limited(2) | {"error_type": name}
    for _ in range(60):
        script.call(name, [failure, None])
    script.emit(Step.CIRCUIT_CHANGED, tool=name, state=name)
    script.turn(name, [failure, failure], body=lambda n: script.call(name, [DOWN], fallback=name))
    return script


def test_the_page_has_plots_and_advice_and_fetches_nothing(tmp_path):
    page = Page(trace("track").report(tmp_path))
    plots = {attributes["aria-label"] for tag, attributes in page.tags if tag == "svg"}
    assert plots >= {"calls over time", "Latency", "Which layer answered", "How often each attempt succeeded"}
    for expected in ("@times_out(0.75)", "Sample: 60", "60 of 60 (100%)", "retries used up"):
        assert expected in page.text
    links = [value for _, each in page.tags for key, value in each.items() if key in ("href", "src")]
    assert sorted(links) == sorted(f"#{each['id']}" for _, each in page.tags if "id" in each)
    assert "url(" not in page.text and "@import" not in page.text


def test_names_and_ids_stay_text(tmp_path):
    marked, plain = (Page(trace(name).report(tmp_path, name)) for name in (MARKUP, "track"))
    assert [(tag, list(each)) for tag, each in marked.tags] == [(tag, list(each)) for tag, each in plain.tags]
    assert f"Turn {MARKUP}" in marked.text


def maybe(*values):
    return st.sampled_from([None, *values])


def numbers(kind):
    bounds = kind.__metadata__[0]
    return st.floats(bounds.ge, bounds.le)


LINES = st.builds(
    Line,
    v=st.just(1),
    name=st.sampled_from([*Step, "added_later"]),
    time=numbers(Moment),
    tool=maybe("a", "b"),
    turn=st.just("t"),
    attempt=maybe(0, 1, 2, 1000),
    duration=st.none() | numbers(Seconds),
    kind=maybe("transient", "control", "new"),
    retry_after=maybe(0, 2, 1e300),
    source=maybe("primary", "direct", "failed", "template", "new"),
    state=maybe("failed", "paused", "success"),
    call=maybe("1", "2"),
    parent=maybe("1", "2"),
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(LINES, min_size=1, max_size=25))
def test_any_events_in_any_order_make_a_report(lines):
    timeline = Timeline("t")
    statistics = Statistics.of(timeline.collect(lines))
    assert msgspec.json.decode(msgspec.json.encode(Report(statistics).data()))["events"] == len(lines)
    page = Page(Report(statistics, (), "t", timeline.entries()))
    for bar in (attributes for tag, attributes in page.tags if tag == "rect"):
        x, width = (float(bar[key].rstrip("%")) for key in ("x", "width"))
        assert 0 <= x <= x + width <= 100.02


@pytest.mark.parametrize(
    ("value", "expected"),
    [(0, "0 s"), (4.2e-5, "42 µs"), (0.25, "250 ms"), (90, "90 s"), (1800, "30 min"), (86400, "24 h")],
)
def test_durations_get_a_fitting_unit(value, expected):
    assert words.seconds(value) == expected


def test_a_share_never_hides_a_failure():
    shares = [words.share(part, 100_000) for part in (0, 1, 12_345, 99_999, 100_000)]
    assert shares == ["0%", "<0.1%", "12.3%", ">99.9%", "100%"]
