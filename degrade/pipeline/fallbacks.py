"""The layers below the attempts, in their fixed order: alternatives, cache, deferral, escalation, default."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from logging import INFO, WARNING
from typing import TYPE_CHECKING, Any

from degrade.core.classify import classify, matches, reason
from degrade.core.errors import Escalated, WiringError
from degrade.core.events import Step
from degrade.core.failure import Failure, Kind, On, Trait
from degrade.core.frames import Frame
from degrade.core.policies import Alternative
from degrade.core.threads import Result
from degrade.core.world import log, log_fault
from degrade.pipeline.attempts import refusal_of
from degrade.pipeline.outcome import Source
from degrade.pipeline.streams import opener

if TYPE_CHECKING:
    from degrade.pipeline.call import Call

OUTAGES = frozenset({Kind.TRANSIENT, Kind.UNAVAILABLE})
FAULTS = OUTAGES | {Kind.BROKEN}


def covers(on: On | None, kinds: frozenset[Kind], failure: Failure) -> bool:
    return failure.kind in kinds if on is None else matches(on, failure)


async def descend(call: Call, failure: Failure) -> None:
    tool, error = call.tool, failure.error
    if tool.alternatives:
        call.degrading = True
        ended = await _alternatives(call, failure)
        call.degrading = False
        if ended:
            return
    if tool.cache is not None and _applies(call, "cache", tool.cache.on, OUTAGES, failure) and _cache(call, failure):
        return
    if (deferred := await defer(call, failure)) is not None:
        error = deferred
    elif tool.escalate is not None and _applies(call, "escalation", tool.escalate.on, FAULTS, failure):
        incident_id = await escalate(call, failure)
        error = Escalated(f"{tool.name} failed ({reason(failure)}), and is incident {incident_id}.", incident_id)
        error.__cause__ = failure.error
        _fell_back(call, Source.ESCALATED, failure)
    call.fail(error)
    if tool.default is not None and _applies(call, "default", tool.default.on, FAULTS, failure):
        value = copy.deepcopy(tool.default.value)
        if tool.is_generator:
            value, _ = await call.port.run(call.parent.child(), opener(lambda: value or (), tool.is_async), (), {})
        _answer(call, Source.DEFAULT, value, failure)
        call.remark, call.notices = None, (call.say("default"), *call.notices)


def _applies(call: Call, layer: str, on: On | None, kinds: frozenset[Kind], failure: Failure) -> bool:
    if call.unsafe is not None and layer != "escalation":
        call.skipped += (f"No {layer}: {call.unsafe}.",)
    elif layer in ("alternative", "deferral") and call.spent_an_argument():
        call.skipped += (f"No {layer}: an argument is an iterator that was used up.",)
    elif not covers(on, kinds, failure):
        call.skipped += (f"No {layer}: it does not cover this {failure.kind} failure.",)
    else:
        return True
    return False


def _answer(call: Call, source: Source, value: Any, failure: Failure) -> None:
    call.value, call.error, call.source = value, None, source
    _fell_back(call, source, failure)


def _fell_back(call: Call, source: Source, failure: Failure) -> None:
    if call.observers is not None:
        call.emit(Step.FELL_BACK, failure, source=source)
    # A circuit has said that it opened; a warning for each call that it turns away would flood the log.
    level = INFO if call.refused and not call.attempts else WARNING
    log.log(level, "%s raised %s; the %s layer took the call", call.tool.name, type(failure.error).__name__, source)
    if failure.trait is Trait.UNRECOGNISED:
        log_fault(call.tool.name, failure.error)


async def _alternatives(call: Call, failure: Failure) -> bool:
    """True when the call has ended, with a value or with an error that nothing may stand in for."""
    tried = call.parent.tried or {}
    if call.tool in tried and (tried[call.tool] is None or tried[call.tool].degrading):
        return False  # its own strategy called this tool again, with other arguments
    tried[call.tool] = call
    for policy in call.tool.alternatives:
        if call.detour is not None:
            (frame, (value, error)), call.detour = call.detour, None
        elif _applies(call, "alternative", policy.on, FAULTS, failure):
            frame = call.parent.child()
            frame.call, frame.tried, frame.busy = call, tried, True
            value, error = await _run_alternative(call, policy, frame)
        else:
            continue
        name = getattr(policy.alt, "__name__", "an alternative")
        if error is None:
            error = refusal_of(None if call.tool.is_write else call.tool.fails_if, name, value)
        if error is None:
            _answer(call, Source.ALTERNATIVE, value, failure)
            call.inherit(frame.beneath)
            call.remark = call.say("alternative")
            return True
        frame.failed = True
        its = classify(error, tool=name)
        if its.kind is Kind.CONTROL:
            raise error
        if its.trait is Trait.UNRECOGNISED:
            log_fault(name, error)
        call.note(call.assess(frame, its))
        call.skipped += (f"{name} raised {type(error).__name__}.",)
        if call.conclusive is not None:
            call.beneath = frame.beneath
            call.fail(call.conclusive)
            return True
    return False


async def _run_alternative(call: Call, policy: Alternative, frame: Frame) -> Result:
    tool = call.tool
    picker = tool.picker(policy.alt)
    try:
        if policy.map_args is None and picker.takes_the_same:
            alt, args, kwargs = policy.alt, call.args, call.kwargs
        elif policy.map_args is None:
            named = call.named()
            alt, (args, kwargs) = picker.bound(named), picker.arguments(named)
        else:
            named = call.named()
            alt, (args, kwargs) = picker.bound(named), picker.place(_mapped(call, policy, named))
    except WiringError:
        raise
    except Exception as error:
        return None, error
    if tool.is_generator:
        return await call.port.run(frame, opener(alt, tool.is_async), args, kwargs)
    run = call.port.callback if tool.is_async and not picker.is_async else call.port.run
    return await run(frame, alt, args, kwargs)


def _mapped(call: Call, policy: Alternative, named: dict[str, Any]) -> Mapping[str, Any]:
    mapped = call.tool.picker(policy.map_args)(named)
    if not isinstance(mapped, Mapping):
        raise WiringError(
            f"{call.tool.name}: map_args returned a {type(mapped).__name__}. Return a dict of the alternative's "
            "arguments by name."
        )
    return mapped


def _cache(call: Call, failure: Failure) -> bool:
    policy, cache = call.tool.cache, call.live.cache
    assert policy is not None and cache is not None
    try:
        if call.cache_key is None or (found := cache.find(call.cache_key, policy.max_age)) is None:
            call.skipped += (f"No cache: it has no result for this call from the last {policy.max_age:g} s.",)
            return False
        value, age = found
        if policy.mark is not None and (marked := policy.mark(value, age)) is not None:
            value = marked  # else it wrote into our copy
    except Exception as error:  # a value that cannot be marked as stale is not served
        log_fault(f"serving the cache of {call.tool.name}", error)
        return False
    _answer(call, Source.CACHE, value, failure)
    call.age, call.notices = age, (call.say("stale", age=call.world.settings.messages.age(age)),)
    return True


async def defer(call: Call, failure: Failure) -> BaseException | None:
    """Queue the call if its policy says so, and return the error that tells of it."""
    policy = call.tool.defer
    if policy is None or not _applies(call, "deferral", policy.on, OUTAGES, failure):
        return None
    from degrade.pipeline import deferral

    if (deferred := await deferral.enqueue(call, failure)) is not None:
        deferred.__cause__ = failure.error
        call.notices = (call.say("queued"),)
        _fell_back(call, Source.DEFERRED, failure)
    return deferred


async def escalate(call: Call, failure: Failure, subject: str | None = None) -> str:
    from degrade.later.incidents import Incidents

    tool = call.tool
    to = tool.escalate.to if tool.escalate else None
    if to or call.world.settings.alerter:
        call.notices = (call.say("alerted"),)
    elif subject is None:
        call.remark = call.say("unavailable")
    report = call.world.service(Incidents).report
    facts = failure.kind, type(failure.error).__name__, reason(failure), subject
    return await call.port.io(functools.partial(report, tool.identity, tool.name, to, *facts))
