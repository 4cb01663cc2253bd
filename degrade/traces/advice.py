"""Settings that the figures support."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from degrade.core.events import Stop
from degrade.core.failure import Kind
from degrade.traces.statistics import Subject
from degrade.traces.words import counted, seconds, share

TIMEOUT_SAMPLE = 60
"""With fewer, there is over a 5% chance that no attempt at all came from beyond the true P95."""
ATTEMPT_SAMPLE = 30
"""None of 30 puts the true rate under `WORTHWHILE`, with 95% confidence."""
HINT_SAMPLE = 10
WORTHWHILE = 0.1
"""The share of its tries in which a further attempt has to succeed."""
SHORTEST_TIMEOUT = 0.1
"""Below this, a pause of the process would pass for an outage."""
LONGEST_WAIT = 30.0
"""The longest `retry_after` that a call without a deadline waits for."""


@attrs.frozen
class Advice:
    """One recommendation, or the reason for making none."""

    topic: str
    sample: int
    reason: str
    settings: dict[str, float] = attrs.Factory(dict)
    """Empty when the evidence is too thin."""

    def code(self, subject: Subject) -> str | None:
        """The settings as the user would type them."""
        if not self.settings:
            return None
        if not subject.is_turn and self.topic == "timeout":
            return f"@times_out({self.settings['seconds']:g})"
        arguments = ", ".join(f"{name}={value:g}" for name, value in self.settings.items())
        return f"{'FallbackPolicy' if subject.is_turn else '@retryable'}({arguments})"


def advise(subject: Subject) -> Iterator[Advice]:
    if subject.tried:
        yield _timeout(subject)
    if subject.retries or subject.failures[Kind.TRANSIENT]:
        yield _attempts(subject)
    if subject.hints:
        yield _waits(subject)


def _too_few(topic: str, sample: int, noun: str, needed: int) -> Advice:
    return Advice(topic, sample, f"Too few to judge: {counted(sample, noun)}, and {needed} are needed.")


def _timeout(subject: Subject) -> Advice:
    sample = len(subject.successes)
    if sample < TIMEOUT_SAMPLE:
        return _too_few("timeout", sample, "successful attempt", TIMEOUT_SAMPLE)
    p95 = subject.successes.percentile(95)
    limit = max(float(f"{3 * p95:.3g}"), SHORTEST_TIMEOUT)
    reason = f"Three times the P95 of successful attempts ({seconds(p95)})"
    if 3 * p95 < SHORTEST_TIMEOUT:
        reason += f", raised to {seconds(limit)} to ride out pauses of the process"
    reason += f". It would have cut off {subject.successes.above(limit) or 'none'} of them."
    cut = sum(count for error, count in subject.errors.items() if "Timeout" in error)
    if cut > 0.05 * (sample + cut):
        reason += f" {cut:,} more timed out, so the true P95 may be higher."
    if subject.writes:
        reason += " A write that times out has an unknown outcome, so err on the long side."
    return Advice("timeout", sample, reason, {"timeout_per_attempt" if subject.is_turn else "seconds": limit})


def _attempts(subject: Subject) -> Advice:
    tried, succeeded = subject.tried, subject.succeeded
    if not subject.retries:
        transient = counted(subject.failures[Kind.TRANSIENT], "transient failure")
        return Advice("attempts", 0, f"No retry followed {transient}, so nothing shows whether one would help.")
    judged = sorted(number for number in tried if number > 1 and tried[number] >= ATTEMPT_SAMPLE)
    if not judged:
        return _too_few("attempts", subject.retried, "second attempt", ATTEMPT_SAMPLE)
    # The last that pays, not the first that does not: a later attempt may outlast a short outage.
    best = max((number for number in judged if succeeded[number] >= WORTHWHILE * tried[number]), default=1)
    shown = [number for number in judged if number <= 4 or number in (best, best + 1)]
    rates = "; ".join(
        f"attempt {n} succeeded in {succeeded[n]:,} of {tried[n]:,} ({share(succeeded[n], tried[n])})" for n in shown
    )
    most = max(tried)
    left = min(tried[most] - succeeded[most], subject.stops[Stop.EXHAUSTED])
    if best < judged[-1]:
        conclusion = f"Each attempt past {best} succeeds less than {WORTHWHILE:.0%} of the time, and adds load."
    elif best < most:
        best, conclusion = most, "Later attempts are too rare to judge and add little load, so they stay."
    elif left >= ATTEMPT_SAMPLE:
        best, conclusion = most + 1, f"The last still pays and {left:,} ran out of attempts, so try one more."
    else:
        conclusion = f"The last still pays, and only {left:,} ran out of attempts."
    return Advice("attempts", subject.retries, f"{rates.capitalize()}. {conclusion}", {"max_attempts": best})


def _waits(subject: Subject) -> Advice:
    hints = subject.hints
    if len(hints) < HINT_SAMPLE:
        return _too_few("waits", len(hints), "retry_after value", HINT_SAMPLE)
    median, p95 = hints.percentile(50), hints.percentile(95)
    reason = f"The service's retry_after has a median of {seconds(median)} and a P95 of {seconds(p95)}."
    settings = {}
    if 0 < median <= LONGEST_WAIT:
        settings = {"first_wait": median, "max_retry_wait": min(p95, LONGEST_WAIT)}
        reason += " Retries already wait for it; these settings give other failures as long to clear."
    if long := hints.above(LONGEST_WAIT):
        way_out = "another model with @degrades_to" if subject.is_turn else "@defers or a fallback"
        reason += f" {long:,} asked for over {seconds(LONGEST_WAIT)}, too long to wait: use {way_out}."
    return Advice("waits", len(hints), reason, settings)
