"""Trace files: writing them, and turning them into a report."""
