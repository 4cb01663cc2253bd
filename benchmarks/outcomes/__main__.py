import argparse
import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from benchmarks.outcomes.scoring import CONTENDERS, check_healthy, play
from benchmarks.outcomes.shop import MIXES, customers

SETTINGS = {True: "with downstream idempotency", False: "without downstream idempotency"}


def entrants(dedupes):
    """Where the services dedupe, caution can only lose answers."""
    return [name for name in CONTENDERS if not (dedupes and name.endswith("cautious"))]


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def results(scores):
    header = ["Set-up", "Answered", "Partly", "Template", "Queued", "Repeated", "Untold", "Requests", "Load"]
    rows = [
        [name, *(f"{value:.2f}" if isinstance(value, float) else value for value in asdict(score).values())]
        for name, score in scores.items()
    ]
    return table([*header, "p50 (s)", "p99 (s)"], rows)


def against(ours, peers):
    """Ours beside the best peer's, and whether it is at most half of that."""
    best = min(peers)
    return f"{ours} to {best}: " + ("both none" if ours == best == 0 else "met" if 2 * ours <= best else "not met")


def targets(everything):
    rows = []
    for (mix, dedupes), scores in everything.items():
        ours = scores["degrade"]
        peers = [score for name, score in scores.items() if name not in ("degrade", "no protection")]
        safe = [peer.unanswered for peer in peers if not peer.repeated]
        rows.append(
            [
                mix,
                "yes" if dedupes else "no",
                f"{ours.repeated} and {ours.untold}: {'not met' if ours.repeated or ours.untold else 'met'}",
                against(ours.unanswered, [peer.unanswered for peer in peers]),
                against(ours.unanswered, safe) if safe else "no such peer",
                against(ours.load, [peer.load for peer in peers]) if MIXES[mix].down else "no outage",
            ]
        )
    header = ["Mix", "Services dedupe", "No repeated or untold write", "Unanswered: half the best peer's"]
    return table([*header, "The same, of peers that repeated no write", "Load: half the best peer's"], rows)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.outcomes", description="Outcomes under faults.")
    parser.add_argument("--turns", type=int, default=2000, help="for each mix and contender")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args(arguments)
    if options.turns < 1:
        parser.error("--turns takes a number from 1 up.")
    for dedupes in SETTINGS:
        for name in entrants(dedupes):
            check_healthy(name, dedupes)

    asked = customers(options.turns, options.seed)
    with ProcessPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        started = {
            (mix, dedupes): {
                name: pool.submit(play, name, asked, MIXES[mix], dedupes, options.seed) for name in entrants(dedupes)
            }
            for mix in MIXES
            for dedupes in SETTINGS
        }
        everything = {}
        for (mix, dedupes), futures in started.items():
            everything[mix, dedupes] = {name: future.result() for name, future in futures.items()}
            print(f"{len(everything)} of {len(started)} done", file=sys.stderr)

    versions = ", ".join(f"{name} {version(name)}" for name in ("degrade", "tenacity", "langchain"))
    print(f"{options.turns} turns for each row, seed {options.seed}. In-process fakes and simulated time. {versions}.")
    for (mix, dedupes), scores in everything.items():
        if dedupes:
            print(f"\n### {mix.capitalize()}\n\n{MIXES[mix].about}")
        print(f"\n{SETTINGS[dedupes].capitalize()}:\n\n{results(scores)}")
    print(f"\n### Targets\n\ndegrade's figure, then the best peer's in that column.\n\n{targets(everything)}")
    if options.json:
        rows = [
            {"mix": mix, "dedupes": dedupes, "contender": name, **asdict(score)}
            for (mix, dedupes), scores in everything.items()
            for name, score in scores.items()
        ]
        options.json.write_text(json.dumps({"turns": options.turns, "seed": options.seed, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
