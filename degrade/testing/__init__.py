"""Rehearse failures in a unit test."""

from degrade.testing.box import FakeClock, Sandbox, sandbox

__all__ = ["FakeClock", "Sandbox", "sandbox"]
