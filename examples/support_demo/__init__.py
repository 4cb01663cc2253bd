"""Plays scenes against the agent in `support_agent.py`, on loopback services that fail on cue."""

from .command import main

__all__ = ["main"]
