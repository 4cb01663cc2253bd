"""The library's events and the services' records, in words."""

import textwrap
from collections.abc import Iterable, Iterator

from loopback import Services

from degrade import Event

_FALLBACKS = {
    "alternative": "the backup answered",
    "cache": "served the last good result, with its age",
    "deferred": "queued it in the ledger",
    "escalated": "opened an incident",
}
_STAGES = {"no_tools": "asking the model once more, without tools", "template": "answering with the template"}


def show(label: str, lines: Iterable[str]) -> None:
    """Print lines in a column, with the label beside the first."""
    for line in lines:
        if line:
            print(textwrap.fill(line, 110, initial_indent=f"  {label:<10}", subsequent_indent=" " * 14), flush=True)
            label = ""


def library_steps(events: Iterable[Event]) -> Iterator[str]:
    failed: set[str | None] = set()
    opened: list[str] = []
    for event in events:
        tool = "the model" if event.tool == "answer" else event.tool
        if event.name == "attempt_ended" and event.error_type:
            failed.add(event.call)
            yield f"{tool}: attempt {event.attempt} failed ({event.error_type})"
            yield from opened  # a circuit hears of a failure before observers do
            opened.clear()
        elif event.name == "attempt_started":
            failed.discard(event.call)
        elif event.name == "fell_back":
            yield f"{tool}: {_FALLBACKS.get(str(event.source), event.source)}"
        elif event.name == "call_ended" and event.source == "direct" and event.call in failed:
            yield f"{tool}: asked the service, found the write there, and did not send it again"
        elif event.name == "call_ended" and event.source == "direct":
            yield f"{tool}: succeeded" + (f" on attempt {event.attempt}" if event.attempt != 1 else "")
        elif event.name == "call_ended" and event.source == "replay":
            yield f"{tool}: called again; gave back the first result without running it"
        elif event.name == "call_ended" and event.error_type == "WriteConflict":
            yield f"{tool}: called again in other words; refused to run it"
        elif event.name == "write_changed" and event.state in ("undone", "unknown"):
            yield f"{tool}: recorded as {event.state}"
        elif event.name == "circuit_changed" and event.state == "open":
            opened.append(f"the {tool} circuit is open: its tools are not called until it has cooled down")
        elif event.name == "circuit_changed":
            yield f"the {tool} circuit is {event.state}"
        elif event.name == "stage_entered":
            yield _STAGES.get(str(event.source), f"moving to the {event.source} stage")
        elif event.name == "turn_ended":
            yield f"turn ended: {event.state}"


def records(services: Services) -> list[str]:
    return [
        *(f"ticket {it['id']} for order {it['order_id']}, {it['status']}" for it in services.tickets.records),
        *(f"refund {it['id']} of {it['amount']:g} euros for order {it['order_id']}" for it in services.refunds.records),
        *(f"SMS to {it['phone']}: {it['text']}" for it in services.sms.records),
    ] or ["no writes"]
