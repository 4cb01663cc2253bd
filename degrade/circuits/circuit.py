"""The circuit that users hold: its limits, and its state in the current world."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import attrs

from degrade.circuits.checks import HealthCheck, Monitor
from degrade.core.errors import Duration, WiringError, to_seconds
from degrade.core.failure import Health
from degrade.core.numbers import check_numbers
from degrade.core.world import World, runtime

if TYPE_CHECKING:
    from degrade.circuits.breaker import Breaker

CIRCUITS: weakref.WeakSet[Circuit] = weakref.WeakSet()


class Circuit:
    """Stops calls to a service that is down, and lets them back in carefully. Each process has its own state.

    Args:
        failure_rate: Opens when this share of at least `min_calls` calls in the last `window` has failed.
        consecutive: Also opens after this many failures in a row.
        cooldown: How long it stays open before a call may probe.
        probe_share: The share of calls that probe after that, one at a time.
        min_healthy: Closes when probes have succeeded for this long.
        max_concurrency: Calls beyond this many at once go to their fallbacks.
        check: Watches the service between calls.
    """

    def __init__(
        self,
        name: str,
        *,
        failure_rate: float = 0.6,
        window: Duration = 60,
        min_calls: int = 10,
        consecutive: int = 5,
        cooldown: Duration = 30,
        probe_share: float = 0.01,
        min_healthy: Duration = 10,
        max_concurrency: int | None = None,
        check: HealthCheck | None = None,
    ) -> None:
        from degrade.circuits.breaker import Limits  # here, as importing pybreaker can take 80 ms

        if not isinstance(name, str) or not name:
            raise WiringError("Circuit: give it a name, such as Circuit('billing').")
        if not isinstance(check, HealthCheck | None):
            raise WiringError(f"Circuit {name}: check= takes a HealthCheck. Write check=HealthCheck(...).")
        self.name: str = name
        self._check = check
        self._limits = Limits(
            name,
            failure_rate,
            to_seconds(window),
            min_calls,
            consecutive,
            to_seconds(cooldown),
            probe_share,
            to_seconds(min_healthy),
            max_concurrency,
        )
        check_numbers(f"Circuit {name}", **attrs.asdict(self._limits, filter=lambda f, _: f.name != "name"))
        CIRCUITS.add(self)

    def __repr__(self) -> str:
        return f"Circuit({self.name!r})"

    @property
    def status(self) -> Health:
        """Healthy, degraded (failing now and then, or recovering), unhealthy (open) or unknown (no recent calls)."""
        breaker = breaker_of(self, runtime.world)
        if breaker.monitor is not None:
            breaker.monitor.start()
        return breaker.status()

    def open(self, seconds: Duration | None = None) -> None:
        """Open it now, for `seconds` or else its cooldown. `math.inf` keeps it open until `close()`."""
        breaker_of(self, runtime.world).open(None if seconds is None else to_seconds(seconds))

    def close(self) -> None:
        """Close it now, and forget its failures."""
        breaker_of(self, runtime.world).close()


def breaker_of(circuit: Circuit, world: World) -> Breaker:
    def build() -> Breaker:
        from degrade.circuits.breaker import Breaker

        breaker = Breaker(circuit._limits, world)
        if circuit._check is not None:
            breaker.monitor = Monitor(circuit._check, breaker)
        return breaker

    return world.state(circuit, build)


def health() -> dict[str, Health]:
    """The status of each circuit, by name. Of circuits that share a name, the worst."""
    order = [Health.UNKNOWN, Health.HEALTHY, Health.DEGRADED, Health.UNHEALTHY]
    statuses = [(circuit.name, circuit.status) for circuit in list(CIRCUITS)]
    return dict(sorted(statuses, key=lambda pair: (pair[0], order.index(pair[1]))))
