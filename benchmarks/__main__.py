"""Print the machine and the versions, then run each benchmark in a process of its own."""

import argparse
import os
import platform
import re
import sqlite3
import subprocess
import sys
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).parent
USUAL = ("overhead", "width", "outcomes", "ledger_scale", "report_scale", "mypy_plugin")
ONLY_WHEN_NAMED = ("soak",)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"{package} (not installed)"


def describe() -> str:
    memory = os.sysconf("SC_PAGESIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    packages = ["degrade", *re.findall(r"^[\w-]+", (HERE / "requirements.txt").read_text(), re.MULTILINE)]
    return (
        f"{_processor()}, {os.cpu_count()} cores, {memory:.0f} GiB, {platform.system()} {platform.release()}\n"
        f"{platform.python_implementation()} {platform.python_version()}, SQLite {sqlite3.sqlite_version}\n"
        + ", ".join(map(_version, packages))
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", default=USUAL, help=f"by default {', '.join(USUAL)}; soak only when named")
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in USUAL + ONLY_WHEN_NAMED]:
        parser.error(f"there is no benchmark {unknown[0]}. Choose from: {', '.join(USUAL + ONLY_WHEN_NAMED)}")
    print(describe())
    failed = []
    for name in names:
        print(f"\n## {name}\n", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], cwd=HERE.parent).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"\nFailed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
