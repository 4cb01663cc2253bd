"""Rehearse failures in a unit test."""

from degrade.testing.audit import Problem
from degrade.testing.box import FakeClock, Sandbox, sandbox
from degrade.testing.explore import explore, replay
from degrade.testing.faults import Fail, Fault, Hang, LoseResponse, Outage, RateLimit
from degrade.testing.findings import Exploration, FaultsFound, Finding
from degrade.testing.inject import Injection, inject

__all__ = [
    "Exploration",
    "Fail",
    "FakeClock",
    "Fault",
    "FaultsFound",
    "Finding",
    "Hang",
    "Injection",
    "LoseResponse",
    "Outage",
    "Problem",
    "RateLimit",
    "Sandbox",
    "explore",
    "inject",
    "replay",
    "sandbox",
]
