"""What the plugin adds to mypy's time on 1,000 decorated tools: `python benchmarks/mypy_plugin.py`.

A cold run starts with no cache. In a warm one every tool has been edited, and the libraries come from the cache.
Times are processor seconds, the least of several runs, which is the figure that other load disturbs least.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

MODULES, GROUPS = 10, 25

HEADER = """
from dataclasses import dataclass
from degrade import *

@dataclass
class Order:
    id: str

def by_order(order_id: str) -> str: return order_id
def by_carrier(reference: str) -> str: return reference
def cancel(result: Order, order: Order) -> None: print(order.id)
"""
FOUR_TOOLS = """
@retryable(max_attempts=3)
@degrades_to(by_carrier, map_args=lambda order_id: {"reference": order_id})
@cached_fallback(max_age=900)
def track_N(order_id: str) -> str:
    return by_order(order_id.strip())

@retryable
@idempotent(key="order.id", ignore="reason", undo=cancel)
def refund_N(order: Order, reason: str) -> Order:
    return Order(f"{order.id}: {reason}")

@times_out(5)
@degrades_to(by_order)
@defaults_to("unknown")
async def status_N(order_id: str) -> str:
    return by_carrier(order_id).upper()

@irreversible
def notify_N(phone: str, text: str) -> None:
    print(phone, text)
"""


def timed(folder: Path, plugin: bool, edit: int) -> float:
    tools = "".join(FOUR_TOOLS.replace("_N(", f"_{n}(") for n in range(GROUPS))
    for module in range(MODULES):
        (folder / f"tools_{module}.py").write_text(HEADER + tools + "#" * edit)
    (folder / "mypy.ini").write_text("[mypy]\nstrict = true\n" + "plugins = degrade.mypy\n" * plugin)
    before = os.times()
    done = subprocess.run([sys.executable, "-m", "mypy", "."], cwd=folder, capture_output=True, text=True)
    after = os.times()
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    times: dict[tuple[str, bool], list[float]] = {}
    with tempfile.TemporaryDirectory() as name:
        for _ in range(runs):
            for plugin in (False, True):
                shutil.rmtree(Path(name, ".mypy_cache"), ignore_errors=True)
                for edit, cache in enumerate(("cold", "warm")):
                    times.setdefault((cache, plugin), []).append(timed(Path(name), plugin, edit))
    print(f"mypy {version('mypy')}, {MODULES * GROUPS * 4:,} tools")
    for cache in ("cold", "warm"):
        without, with_it = min(times[cache, False]), min(times[cache, True])
        print(f"{cache}: {without:.2f} s without, {with_it:.2f} s with the plugin ({with_it / without - 1:+.1%})")


if __name__ == "__main__":
    main()
