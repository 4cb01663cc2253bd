from collections.abc import Callable, Sequence
from typing import Any, Protocol, type_check_only

@type_check_only
class _Task(Protocol):
    def s(self) -> object: ...
    def apply_async(
        self, args: Sequence[object], *, countdown: float | None, retry: bool, **options: object
    ) -> object: ...

class Celery:
    finalized: bool
    on_after_finalize: Any
    def __init__(
        self,
        main: str | None = None,
        loader: object = None,
        backend: object = None,
        amqp: object = None,
        events: object = None,
        log: object = None,
        control: object = None,
        set_as_current: bool = True,
        tasks: object = None,
        broker: str | None = None,
        include: object = None,
        changes: object = None,
        config_source: object = None,
        fixups: object = None,
        task_cls: object = None,
        autofinalize: bool = True,
        namespace: str | None = None,
        strict_typing: bool = True,
        config_source_silent: bool = False,
        **kwargs: object,
    ) -> None: ...
    def task(self, *args: object, **opts: object) -> Callable[[Callable[..., Any]], _Task]: ...
    def add_periodic_task(
        self,
        schedule: float,
        sig: object,
        args: Sequence[object] = (),
        kwargs: object = (),
        name: str | None = None,
        **opts: object,
    ) -> str: ...
