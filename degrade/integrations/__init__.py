"""Adapters for frameworks and engines. Each is an extra, imported only when asked for."""
