"""A write that may or may not have happened: how to tell, and the ways out."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import attrs

from degrade.core.classify import chain, classify, is_evidence, matches
from degrade.core.failure import Failure, Kind
from degrade.core.frames import Frame
from degrade.core.threads import Result, Running
from degrade.core.world import log, log_fault
from degrade.pipeline.attempts import Attempts, refusal_of
from degrade.pipeline.outcome import Source
from degrade.pipeline.ports import Port

if TYPE_CHECKING:
    from degrade.pipeline.write import WriteCall

CONFIRM_SECONDS = 30.0
"""The time limit of `confirm`, for a tool that has none."""


def is_not_applied(call: WriteCall, frame: Frame, failure: Failure, ambient: BaseException | None) -> bool:
    if frame.straggler or frame.abandoned or call.unsafe or call.conclusive:
        return False
    declared = [policy.not_applied for policy in (call.tool.idempotent, call.tool.irreversible) if policy]
    if any(matches(on, failure, every=True) for on in declared):
        return True
    # When another tool says that nothing was done it speaks for itself, and the body may have acted before calling it.
    others = (
        {id(error) for tool, error in tuple(frame.beneath.raised) if tool is not call.tool.inner}
        if frame.beneath
        else ()
    )
    return is_evidence(failure, ambient) and not any(id(link) in others for link in chain(failure.error))


def judged(call: WriteCall, straggler: Running | None) -> Running | None:
    """A late result is held to `@fails_if` like any other."""
    if straggler is None or call.tool.fails_if is None:
        return straggler
    late, tool = Running(), call.tool

    def ended(result: Result) -> None:
        late.finish(result if result[1] is not None else (result[0], refusal_of(tool.fails_if, tool.name, result[0])))

    straggler.then(ended)
    return late


async def resolve(call: WriteCall, failure: Failure) -> Failure | None:
    """Look for a way out. None means that the write happened, and the call has its value."""
    seconds = call.tool.timeout.seconds if call.tool.timeout else CONFIRM_SECONDS
    for _ in range(3):  # a body that runs late starts the settling time again
        left = call.parent.time_left()
        unsettled = await inquire(call, call.port, max(1.0, seconds if left is None else min(seconds, left)))
        if unsettled is None:
            return None if call.has_value else failure
        if unsettled <= 0:
            call.claim.doubt = False
            return attrs.evolve(failure, maybe_applied=False)
        waiting = attrs.evolve(failure, retry_after=max(unsettled, failure.retry_after or 0.0))
        # Worth the wait only if, but for the doubt, the call would be retried.
        if Attempts.reason_to_stop(call, failure) is not None or not call.fits(unsettled, unsettled):
            break
        await call.wait(waiting, unsettled)
    return waiting


async def inquire(call: WriteCall, port: Port, limit: float) -> float | None:
    """Ask `confirm`. Returns the seconds until its "nothing" counts, or None if it gave no such answer."""
    claim, policy = call.claim, call.tool.idempotent
    if claim.late is None and policy is not None and policy.confirm is not None:
        # Taken before the question: an answer from before the settling time proves nothing.
        unsettled = await port.io(functools.partial(claim.unsettled, policy.settle))
        picker, frame = call.tool.picker(policy.confirm), call.aside()
        args, kwargs = picker.arguments(call.arguments)
        found, error = await port.callback(frame, picker.bound(call.arguments), args, kwargs, limit)
        returns = call.tool.parameters.hints["return"]
        if error is not None:
            if classify(error).kind is Kind.CONTROL:
                raise error
            log_fault(f"the confirm of {call.tool.name}", error)
        elif (why := _inconclusive(frame, found, returns)) is not None:
            log.warning("%s: its confirm proves nothing, as it %s.", call.tool.name, why)
        elif found is not None and found is not False:
            call.value, call.has_value = None if found is True and returns in (type(None), Any) else found, True
        elif claim.late is None and not call.resends:
            return unsettled
    if claim.late is not None and not call.has_value:
        (call.value,), call.has_value = claim.late, True
    return None


def _inconclusive(frame: Frame, found: Any, returns: Any) -> str | None:
    inner = list(frame.beneath.degraded.values()) if frame.beneath else []
    if any(each.source is not Source.ALTERNATIVE for each in inner):
        return "used a cached or default value"
    if (found is False and returns is bool) or (type(found) in (str, list, tuple, dict, set) and not found):
        return f"returned {found!r}, which could be a result or mean that there is none. Return None for none"
    return None
