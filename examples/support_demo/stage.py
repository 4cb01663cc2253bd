"""What one scene is played on: fresh services, a model that can be cut off, and a record of what happened."""

import time
from collections import Counter
from collections.abc import Callable

from loopback import Services

import degrade
from degrade import Event, Incident, TurnInput, TurnResult

from .narration import library_steps, show


class Stage:
    def __init__(self, answer: Callable[[TurnInput], TurnResult[str]]) -> None:
        self.answer = answer
        self.services = Services()
        self.services.refunds.dedupes = False  # so that only the library stands between a retry and a second payment
        self.model_fails: Callable[[], bool] = lambda: False
        """Asked before each request to the model, whether it is the scripted one or a real one."""
        self.events: list[Event] = []
        self.alerts: list[Incident] = []
        self.results: list[TurnResult[str]] = []
        self.texts_owed = 1
        self._shown = 0
        degrade.configure(observers=[self.events.append], alerter=self.alerts.append)

    def ask(self, message: str) -> None:
        show("customer", [message])
        result = self.answer(TurnInput(message, session_id="demo", user_id="ada"))
        self.results.append(result)
        self.catch_up()
        show("agent", result.text.splitlines())

    def catch_up(self) -> None:
        """Print what the library has done since the last time."""
        events = self.events[self._shown :]
        self._shown += len(events)
        show("degrade", library_steps(events))

    def saw(self, name: str, **fields: str) -> bool:
        events = (event for event in list(self.events) if event.name == name)
        return any(all(getattr(event, key) == value for key, value in fields.items()) for event in events)

    def wait_for(self, what: str, condition: Callable[[], object], seconds: float = 120) -> None:
        give_up = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > give_up:
                raise TimeoutError(f"{what} did not come within {seconds:g} s.")
            time.sleep(0.02)

    def repeats(self) -> list[str]:
        """Judged by the services' own records, and not by anything that the library says."""
        tickets = Counter(f"open tickets for order {it['order_id']}" for it in self.services.tickets.open)
        refunds = Counter(f"refunds for order {it['order_id']}" for it in self.services.refunds.records)
        texts = Counter(f"texts to {it['phone']}" for it in self.services.sms.records)
        limits = (tickets, 1), (refunds, 1), (texts, self.texts_owed)
        return [f"{count} {what}" for counts, most in limits for what, count in counts.items() if count > most]
