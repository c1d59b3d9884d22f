"""Put a table of results in its place in docs/benchmarks.md."""

import re
from pathlib import Path

import pandas as pd

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def publish(section, rows):
    """Print the rows, and write them between `<!-- section -->` and the next `<!-- end -->`."""
    frame = pd.DataFrame(rows).fillna("")
    table = frame.to_markdown(index=False, disable_numparse=True) if len(frame) else "Not run."
    print(table, end="\n\n", flush=True)
    block = re.compile(rf"(<!-- {section} -->).*?(<!-- end -->)", re.DOTALL)
    text, places = block.subn(
        lambda found: f"{found[1]}\n\n{table}\n\n{found[2]}", PAGE.read_text(encoding="utf-8")
    )
    if not places:
        raise ValueError(f"{PAGE.name} has no place marked <!-- {section} -->.")
    PAGE.write_text(text, encoding="utf-8")
