"""Time each job beside its nearest alternatives. Stored timings are not taken again.

python -m benchmarks.speed [section ...]
"""

import argparse
import json
from pathlib import Path

import torch

from benchmarks.publish import publish
from benchmarks.speed_jobs import DEFAULT, SECTIONS

RESULTS = Path(__file__).parent / "results" / "speed.json"


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def rows(jobs):
    """Each time after a row's first is also given as a multiple of the first."""
    for job, times in jobs.items():
        (first, base), *others = times.items()
        row = {"Job": job, first: duration(base)}
        yield row | {name: f"{duration(time)} ({time / base:,.2f}×)" for name, time in others}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--again", action="store_true", help="replace earlier timings")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {', '.join(unknown)}")
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for section in [SECTIONS[name] for name in options.sections] or DEFAULT:
        torch.manual_seed(0)
        for table, job, column, measure in section():
            times = results.setdefault(table, {}).setdefault(job, {})
            if options.again or column not in times:
                times[column] = float(f"{measure():.4g}")
                RESULTS.write_text(json.dumps(results, indent=1) + "\n")
        publish(table, rows(results[table]))


if __name__ == "__main__":
    main()
