"""Measurements of degrade, alone and beside its peers. Run them with `python -m benchmarks`."""
