"""Each scene breaks something and has the customer ask. Its docstring is its title."""

from degrade.testing import FakeClock

from .narration import show
from .stage import Stage

PHONE = "+15550100"


def healthy(stage: Stage, clock: FakeClock) -> None:
    """A healthy turn"""
    stage.ask("Where is order 42?")


def flaky_carrier(stage: Stage, clock: FakeClock) -> None:
    """A flaky carrier"""
    show("fault", ["tracking answers 503 twice"])
    stage.services.tracking.fail(times=2)
    stage.ask("Where is order 42?")
    show("fault", ["tracking stays down; the backup carrier is up"])
    stage.services.tracking.fail()
    stage.ask("And where is order 43?")


def stale_answer(stage: Stage, clock: FakeClock) -> None:
    """A stale answer"""
    stage.ask("Where is order 42?")
    show("fault", ["12 minutes later, tracking and the backup carrier are both down"])
    clock.advance(12 * 60)
    stage.services.tracking.fail()
    stage.services.carrier.fail()
    stage.ask("Where is order 42 now?")


def lost_refund_response(stage: Stage, clock: FakeClock) -> None:
    """A lost refund response"""
    show("fault", ["the refund is paid, and the connection drops before the response"])
    stage.services.refunds.lose_response(method="POST")
    stage.ask("Order 44 never came. Please refund my 30 euros.")


def model_fails_after_sms(stage: Stage, clock: FakeClock) -> None:
    """The model fails after the SMS"""
    show("fault", ["the model fails once, just after the SMS has gone out"])
    stage.model_fails = lambda: bool(stage.services.sms.records) and not stage.saw("attempt_ended", tool="answer")
    stage.ask(f"Order 44 is lost. Open a ticket and text me at {PHONE}.")


def total_outage(stage: Stage, clock: FakeClock) -> None:
    """A total outage"""
    show("fault", ["the model and every service go down, just after the refund is paid"])

    def everything_fails() -> bool:
        if stage.services.refunds.records:
            for service in stage.services.all:
                service.fail()
        return bool(stage.services.refunds.records)

    stage.model_fails = everything_fails
    stage.ask("Please refund my 30 euros for order 44.")
    stage.ask("Hello? Where is order 42?")


def lasting_outage(stage: Stage) -> None:
    """A lasting outage, in real time and with the background worker"""
    show("fault", ["the back office, which keeps tickets and refunds, is down"])
    stage.services.tickets.fail()
    stage.services.refunds.fail()
    stage.ask(f"Order 44 is lost. Open a ticket and refund my 30 euros. My number is {PHONE}.")
    if stage.saw("incident_changed"):
        stage.wait_for("The alert", lambda: stage.alerts)
    show("alert", [f"{incident.tool} failed: {incident.reason}" for incident in stage.alerts])

    show("later", ["the back office is up again"])
    texts = len(stage.services.sms.records)
    stage.texts_owed = min(texts, 1) + 1  # a real model may have sent one of its own
    stage.services.clear()
    if stage.saw("job_changed"):
        stage.wait_for(
            "The text about the queued ticket",
            lambda: sum(event.name == "call_ended" and event.tool == "send_sms" for event in stage.events) > texts,
        )
    stage.catch_up()


SIMULATED = healthy, flaky_carrier, stale_answer, lost_refund_response, model_fails_after_sms, total_outage
"""These run in `degrade.testing.sandbox()`, where waits take no time and twelve minutes can pass at once."""
