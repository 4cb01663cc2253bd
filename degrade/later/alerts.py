"""What people are sent, and how."""

from __future__ import annotations

import inspect
import re
from typing import Any

import attrs

from degrade.core.errors import DegradeError
from degrade.core.failure import Kind
from degrade.core.policies import Alerter
from degrade.core.world import log

TIMEOUT_SECONDS = 20.0

# Chat services find mentions, links and markup by these. The look-alikes read the same and mean nothing.
_INERT = str.maketrans("@<>[]`*|~&#\\", "＠‹›［］'∗¦˜＆＃＼")
_LINK = re.compile(r"(?<=\w)\.(?=[^\W\d])|(?<=\d)\.(?=\d+\.\d)|:(?=[^\s\d])|。")


def inert(text: str) -> str:
    """Text on one line that cannot ping a channel or become a link."""
    printable = "".join(each if each.isprintable() else " " for each in text)
    return _LINK.sub(lambda found: found[0] + " ", printable.translate(_INERT))


@attrs.frozen
class Incident:
    """One tool's run of failures. It holds no argument, and no text of other people's exceptions."""

    id: str
    tool: str
    kind: Kind
    error_type: str
    reason: str
    """The latest failure in a few words, made safe for a chat message."""
    count: int
    """The failures so far. The first alert is followed by others only as this grows."""
    first_at: float
    last_at: float
    subject: str | None = None
    """The id of the latest unknown write or dead job, for `degrade ledger show`."""

    @property
    def text(self) -> str:
        times = "" if self.count == 1 else f" {self.count} times"
        return (
            f"{inert(self.tool)} failed{times} ({self.kind}): {self.reason}\n"
            f"See: degrade ledger show {self.subject or self.id}"
        )

    def __str__(self) -> str:
        return self.text


def url_problem(url: str) -> str | None:
    """What is wrong with an alerter's URL, which holds a secret and is never quoted."""
    try:
        import apprise
    except ImportError:
        return "is a URL, and Apprise is not installed. Install degrade's `apprise` extra."
    return None if apprise.Apprise().add(url) else "is not a URL that Apprise knows. Check its scheme and tokens."


def deliver(alerter: Alerter | None, incident: Incident) -> None:
    """Send one alert on this thread, or raise."""
    if alerter is None:
        log.critical("%s", incident.text)
    elif isinstance(alerter, str):
        _send_to_url(alerter, incident)
    elif inspect.isawaitable(sending := alerter(incident)):
        import asyncio

        asyncio.run(asyncio.wait_for(sending, TIMEOUT_SECONDS))


def _send_to_url(url: str, incident: Incident) -> None:
    import apprise

    # Sending on this daemon thread: Apprise's own pool would hold up the exit, and takes no work once it has begun.
    sender: Any = apprise.Apprise(asset=apprise.AppriseAsset(async_mode=False, service_timeout=0))
    sender.add(url)
    title = f"degrade: {inert(incident.tool)} needs attention"
    if not sender.notify(body=incident.text, title=title, notify_type="failure", body_format="text"):
        raise DegradeError("not delivered")
