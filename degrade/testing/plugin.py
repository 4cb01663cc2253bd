"""The pytest plugin, which loads by itself once the package is installed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from degrade.testing import Sandbox


@pytest.fixture
def degrade_sandbox() -> Iterator[Sandbox]:
    """The test runs inside `degrade.testing.sandbox()`."""
    from degrade.testing import sandbox

    with sandbox() as box:
        yield box


@pytest.fixture(autouse=True)
def _degrade_ledger(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """Unless a ledger is configured, each test gets its own: a write from the last run would replay in this one."""
    from degrade.core.world import runtime

    world, before = runtime.world, runtime.world.default_ledger
    used = []

    def temporary() -> str:
        used.append(os.environ.get("DEGRADE_LEDGER") or str(tmp_path_factory.mktemp("degrade") / "ledger.db"))
        return used[-1]

    def forget() -> None:
        from degrade.ledger.opening import Ledgers

        if (ledger := world.service(Ledgers).opened.pop(None, None)) is not None:
            ledger.close()

    if world.services:
        forget()
    world.default_ledger = temporary
    yield
    if used:
        forget()
    world.default_ledger = before
