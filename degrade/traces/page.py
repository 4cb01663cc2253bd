"""The report as one HTML file, with no scripts and nothing to fetch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from importlib import resources

from degrade.traces import plots
from degrade.traces.advice import advise
from degrade.traces.plots import text
from degrade.traces.report import Report, Table, added_load, helped
from degrade.traces.statistics import UNANSWERED, Subject, verdict
from degrade.traces.words import counted, share, tally

_NUMBERS = ("Runs", "P50", "P95", "P99", "Added load", "Seconds")


def render(report: Report) -> str:
    style = resources.files("degrade.traces").joinpath("page.css").read_text(encoding="utf-8")
    body = "\n".join(_body(report))
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>degrade report</title>
<style>{style}</style>
</head>
<body><main>
{body}
</main></body>
</html>
"""


def _body(report: Report) -> Iterator[str]:
    statistics = report.statistics
    subjects = statistics.ranked()
    yield f'<h1>degrade report</h1><p class="faint">{text(report.headline())}</p>'
    for warning in report.warnings():
        yield f'<p class="card warning">{text(warning)}</p>'
    if report.timeline:
        yield _timeline(report)
        yield "<h2>The whole trace</h2>"
    if subjects:
        yield f'<dl class="tiles">{"".join(_tiles(subjects))}</dl>'
    charts = [
        f"<div><h4>{noun.capitalize()} over time (UTC)</h4>{plots.activity(series, noun)}</div>"
        for noun, series in (("turns", statistics.turn_activity), ("calls", statistics.call_activity))
        if series.slots
    ]
    if charts:
        yield f'<div class="card plots">{"".join(charts)}</div>'
    latency = report.latency()
    links = [[f'<a href="#s{n}">{text(name)}</a>', *map(text, rest)] for n, (name, *rest) in enumerate(latency.rows)]
    yield _table(latency, links)
    for table in (report.retries(), report.refusals(), _failed_turns(report), report.changes()):
        yield _table(table, [list(map(text, row)) for row in table.rows])
    if subjects:
        yield "<h2>Details and recommended settings</h2>"
    for number, subject in enumerate(subjects):
        yield f'<section class="card" id="s{number}">{"".join(_details(subject))}</section>'


def _tiles(subjects: Sequence[Subject]) -> Iterator[str]:
    turns: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    for subject in subjects:
        (turns if subject.is_turn else calls).update(subject.sources)
    tiles = {}
    if turns:
        tiles["Turns"] = f"{turns.total():,}"
        tiles["No model answered"] = share(sum(turns[source] for source in UNANSWERED), turns.total())
    if calls:
        tiles["Tool calls"] = f"{calls.total():,}"
        for name in ("fell back", "failed"):
            count = sum(count for source, count in calls.items() if verdict(source) == name)
            tiles[f"Calls that {name}"] = share(count, calls.total())
        tools = [each for each in subjects if not each.is_turn]
        tiles["Load added by retries"] = share(
            sum(each.retries for each in tools), sum(each.tried[1] for each in tools)
        )
    for name, value in tiles.items():
        yield f"<div><dt>{name}</dt><dd>{text(value)}</dd></div>"


def _table(table: Table, rows: Sequence[Sequence[str]], style: str = "") -> str:
    """`rows` are the table's rows as markup."""
    if not rows:
        return ""
    marks = [' class="number"' if column in _NUMBERS else "" for column in table.columns]

    def row(tag: str, cells: Sequence[str]) -> str:
        return (
            "<tr>" + "".join(f"<{tag}{mark}>{cell}</{tag}>" for mark, cell in zip(marks, cells, strict=True)) + "</tr>"
        )

    head, body = row("th", list(map(text, table.columns))), "\n".join(row("td", cells) for cells in rows)
    return (
        f'<h2>{text(table.title)}</h2><div class="card {style}">'
        f"<table><thead>{head}</thead><tbody>{body}</tbody></table></div>"
    )


def _failed_turns(report: Report) -> Table:
    table = report.failed_turns()
    rows = [[*row, "".join(turns.examples[:1])] for row, (*_, turns) in zip(table.rows, report.causes(), strict=True)]
    return Table(table.title, [*table.columns, "An id for --turn"], rows)


def _timeline(report: Report) -> str:
    steps, length = report.steps(), report.timeline[-1].offset
    rows = [
        [*map(text, row), plots.waterfall(entry, length)]
        for row, entry in zip(steps.rows, report.timeline, strict=True)
    ]
    return _table(Table(steps.title, [*steps.columns, "When"], []), rows, "steps")


def _details(subject: Subject) -> Iterator[str]:
    runs = counted(subject.runs, "turn" if subject.is_turn else "call")
    yield f'<h3>{text(subject.name)} <small>{runs}</small></h3><div class="plots">'
    if subject.latency:
        yield f"<div><h4>Latency, with retries and fallbacks</h4>{plots.latency(subject.latency)}</div>"
    if subject.sources:
        yield f"<div><h4>Answered by</h4>{plots.answers(subject.sources)}"
        if subject.errors:
            yield f"<h4>Errors of failed attempts</h4><p>{text(tally(subject.errors, 5))}</p>"
        yield "</div>"
    if subject.tried:
        yield f"<div><h4>Attempts that succeeded</h4>{plots.attempts(subject)}"
        if subject.retried:
            yield f"<p>{text(f'A retry helped {helped(subject)}, for {added_load(subject)} more load.')}</p>"
        yield "</div>"
    yield "</div>"
    for advice in advise(subject):
        if code := advice.code(subject):
            sample = f"<small>Sample: {advice.sample:,}.</small>"
            cells = f"<code>{text(code)}</code><span>{text(advice.reason)} {sample}</span>"
        else:
            cells = f"<span>No advice on {advice.topic}</span><span>{text(advice.reason)}</span>"
        yield f'<div class="advice{"" if code else " faint"}">{cells}</div>'
