"""Each library, set up for each job as its own users would set it up for speed.

A name with "glue" in it lacks a feature, and gets the small wrapper that a user would write. All make three attempts
with no wait, and open their breaker after five failures.
"""

import asyncio
import functools
import pickle
import threading
import time
from collections.abc import Callable
from inspect import iscoroutinefunction as is_async
from typing import Any

import aioresilience
import attrs
import backoff
import cachetools
import circuitbreaker
import hyx.circuitbreaker
import hyx.fallback
import hyx.retry
import hyx.timeout
import purgatory
import pybreaker
import pyresilience
import redress
import stamina
import tenacity

import degrade
from benchmarks.timing import OURS

ATTEMPTS, THRESHOLD, COOLDOWN = 3, 5, 3600

Tool = Callable[..., Any]


@attrs.frozen
class Job:
    """The layers that a scenario asks for. A backup comes with a breaker."""

    retry: bool = True
    backup: Tool | None = None
    cache: bool = False
    limit: float | None = None


Builder = Callable[[Tool, Job], Tool]

stamina.instrumentation.set_on_retry_hooks([])


def _degrade(tool: Tool, job: Job) -> Tool:
    if job.cache:
        tool = degrade.cached_fallback(tool)
    if job.limit:
        tool = degrade.times_out(job.limit)(tool)
    if job.backup:
        circuit = degrade.Circuit(f"service-{id(tool)}", consecutive=THRESHOLD, cooldown=COOLDOWN)
        tool = degrade.guarded(circuit)(degrade.degrades_to(job.backup)(tool))
    return degrade.retryable(max_attempts=ATTEMPTS, first_wait=0)(tool) if job.retry else tool


def _glue_fallback(tool: Tool, backup: Tool) -> Tool:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return tool(*args, **kwargs)
        except Exception:
            return backup(*args, **kwargs)

    async def acall(*args: Any, **kwargs: Any) -> Any:
        try:
            return await tool(*args, **kwargs)
        except Exception:
            return await backup(*args, **kwargs)

    return acall if is_async(backup) else call


def _glue_cache(tool: Tool, awaited: bool) -> Tool:
    """The cheapest bounded, thread-safe store of dated snapshots. Pickle beats deepcopy, and LRUCache TTLCache."""
    store: cachetools.LRUCache[Any, tuple[float, bytes]] = cachetools.LRUCache(1024)
    lock, now, dumps = threading.Lock(), time.time, pickle.dumps

    def last_good(key: Any, error: Exception) -> Any:
        with lock:
            stored_at, snapshot = store.get(key, (0, b""))
        if now() - stored_at > 300:
            raise error
        return pickle.loads(snapshot)

    # The success path is spelled out in both, since a shared helper would charge the peers for one more call.
    def call(*args: Any, **kwargs: Any) -> Any:
        key = args, *kwargs.items()
        try:
            value = tool(*args, **kwargs)
        except Exception as error:
            return last_good(key, error)
        with lock:
            store[key] = now(), dumps(value, 5)
        return value

    async def acall(*args: Any, **kwargs: Any) -> Any:
        key = args, *kwargs.items()
        try:
            value = await tool(*args, **kwargs)
        except Exception as error:
            return last_good(key, error)
        with lock:
            store[key] = now(), dumps(value, 5)
        return value

    return acall if awaited else call


def _glue_limit(tool: Tool, seconds: float) -> Tool:
    async def call(*args: Any, **kwargs: Any) -> Any:
        async with asyncio.timeout(seconds):
            return await tool(*args, **kwargs)

    return call


def _pyresilience(tool: Tool, job: Job) -> Tool:
    retry = pyresilience.RetryConfig(ATTEMPTS, delay=0, jitter=False, retry_on=(ConnectionError,))
    backup = job.backup
    return pyresilience.resilient(
        retry=retry if job.retry else None,
        circuit_breaker=backup and pyresilience.CircuitBreakerConfig(THRESHOLD, COOLDOWN),
        fallback=backup and pyresilience.FallbackConfig(backup),
        timeout=job.limit and pyresilience.TimeoutConfig(job.limit),
    )(tool)


def _redress(tool: Tool, job: Job) -> Tool:
    options = {
        "classifier": redress.default_classifier,
        "strategy": lambda context: 0.0,
        "max_attempts": ATTEMPTS,
        "attempt_timeout_s": job.limit,
    }
    if not job.backup:
        return redress.retry(**options)(tool)
    policy, retry = (redress.AsyncPolicy, redress.AsyncRetry) if is_async(tool) else (redress.Policy, redress.Retry)
    breaker = redress.CircuitBreaker(failure_threshold=THRESHOLD, recovery_timeout_s=COOLDOWN)
    run = policy(retry=retry(**options), circuit_breaker=breaker).call
    return _glue_fallback(lambda *args, **kwargs: run(lambda: tool(*args, **kwargs)), job.backup)


def _hyx(tool: Tool, job: Job) -> Tool:
    if job.limit:
        tool = hyx.timeout.timeout(job.limit)(tool)
    if job.backup:
        tool = hyx.circuitbreaker.consecutive_breaker(ConnectionError, THRESHOLD, COOLDOWN)(tool)
    if job.retry:
        tool = hyx.retry.retry(on=ConnectionError, attempts=ATTEMPTS - 1, backoff=0.0)(tool)  # it counts retries
    return hyx.fallback.fallback(job.backup)(tool) if job.backup else tool


def _aioresilience(tool: Tool, job: Job) -> Tool:
    if job.backup:
        tool = aioresilience.circuit_breaker("service", THRESHOLD, COOLDOWN, timeout=job.limit)(tool)
    if job.retry:
        tool = aioresilience.retry(ATTEMPTS, initial_delay=0, jitter=0, retry_on_exceptions=(ConnectionError,))(tool)
    return aioresilience.fallback(job.backup)(tool) if job.backup else tool


_RETRIES = {
    "tenacity": tenacity.retry(
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        retry=tenacity.retry_if_exception_type(ConnectionError),
        reraise=True,
    ),
    "stamina": stamina.retry(
        on=ConnectionError, attempts=ATTEMPTS, timeout=None, wait_initial=0, wait_max=0, wait_jitter=0
    ),
    "backoff": backoff.on_exception(
        backoff.constant, ConnectionError, max_tries=ATTEMPTS, interval=0, jitter=None, logger=None
    ),
}


def _circuitbreaker(tool: Tool) -> Tool:
    return circuitbreaker.circuit(THRESHOLD, COOLDOWN)(tool)


def _pybreaker(tool: Tool) -> Tool:
    return pybreaker.CircuitBreaker(THRESHOLD, COOLDOWN)(tool)


def _purgatory(tool: Tool) -> Tool:
    factory = purgatory.AsyncCircuitBreakerFactory if is_async(tool) else purgatory.SyncCircuitBreakerFactory
    return factory(THRESHOLD, COOLDOWN)("service")(tool)


_BREAKERS = {"circuitbreaker": _circuitbreaker, "pybreaker": _pybreaker, "purgatory": _purgatory}


def _assembled(retry: str | None, breaker: str | None, tool: Tool, job: Job) -> Tool:
    """A retry library and a breaker library, with glue for the rest."""
    if job.limit:
        tool = _glue_limit(tool, job.limit)
    if retry:
        tool = _RETRIES[retry](tool)
    if breaker and job.backup:
        tool = _glue_fallback(_BREAKERS[breaker](tool), job.backup)
    return tool


def _with_cache(build: Builder, tool: Tool, job: Job) -> Tool:
    return _glue_cache(build(tool, job), is_async(tool))


def entries(job: Job, awaited: bool) -> dict[str, Builder]:
    """Everything that can do the job, ours included."""
    found: dict[str, Builder] = {"pyresilience": _pyresilience, "redress + glue" if job.backup else "redress": _redress}
    if awaited:
        found |= {"hyx": _hyx, "aioresilience": _aioresilience}
    # pybreaker's async support is for Tornado.
    first = "circuitbreaker" if awaited else "pybreaker"
    pairs: list[tuple[str | None, str | None]]
    if not job.backup:
        pairs = [(retry, None) for retry in _RETRIES]
    elif not job.retry:
        pairs = [(None, "purgatory")] + ([] if awaited else [(None, first)])
        # Its own fallback answers only once the breaker is open, which is all that this job asks.
        found["circuitbreaker"] = lambda tool, job: circuitbreaker.circuit(
            THRESHOLD, COOLDOWN, fallback_function=job.backup
        )(tool)
    elif job.limit and not awaited:
        pairs = []  # a time limit on sync code is more than glue
    else:
        pairs = [("tenacity", first), ("stamina", "purgatory"), ("backoff", "circuitbreaker")]
    for pair in pairs:
        found[" + ".join(filter(None, [*pair, job.backup and "glue"]))] = functools.partial(_assembled, *pair)
    if job.cache:
        found = {
            name.removesuffix(" + glue") + " + glue": functools.partial(_with_cache, build)
            for name, build in found.items()
        }
    return found | {OURS: _degrade}
