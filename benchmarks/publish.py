"""Put a table of results in its place in docs/benchmarks.md."""

import re
from pathlib import Path

import pandas as pd

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def publish(section, rows):
    table = pd.DataFrame(rows).fillna("").to_markdown(index=False, disable_numparse=True)
    print(table, end="\n\n", flush=True)
    block = re.compile(rf"(<!-- {section} -->).*?(<!-- end -->)", re.DOTALL)
    PAGE.write_text(
        block.sub(lambda found: f"{found[1]}\n\n{table}\n\n{found[2]}", PAGE.read_text())
    )
