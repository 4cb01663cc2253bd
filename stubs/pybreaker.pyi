# Only what degrade uses. pybreaker's own types let `call` take any arguments, and a state be any string.

from collections.abc import Callable, Iterable, Sequence
from typing import Final, Literal, ParamSpec, TypeAlias, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")
_State: TypeAlias = Literal["open", "closed", "half-open"]

STATE_OPEN: Final[_State]
STATE_CLOSED: Final[_State]
STATE_HALF_OPEN: Final[_State]

class CircuitBreakerStorage:
    def __init__(self, name: str) -> None: ...

class CircuitBreakerState:
    def __init__(self, cb: CircuitBreaker, name: _State) -> None: ...
    @property
    def name(self) -> _State: ...

class CircuitBreakerListener:
    def state_change(
        self, cb: CircuitBreaker, old_state: CircuitBreakerState | None, new_state: CircuitBreakerState
    ) -> None: ...

class CircuitBreaker:
    def __init__(
        self,
        fail_max: int = 5,
        reset_timeout: float = 60,
        success_threshold: int = 1,
        exclude: Iterable[type[BaseException] | Callable[[BaseException], bool]] | None = None,
        listeners: Sequence[CircuitBreakerListener] | None = None,
        state_storage: CircuitBreakerStorage | None = None,
        name: str | None = None,
        throw_new_error_on_trip: bool = True,
    ) -> None: ...
    @property
    def fail_counter(self) -> int: ...
    def call(self, func: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T: ...
    def open(self) -> bool: ...
    def half_open(self) -> None: ...
    def close(self) -> None: ...
