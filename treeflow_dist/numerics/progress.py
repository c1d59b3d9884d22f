"""Progress bars."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(show: bool | None = None, **options: Any) -> tqdm:
    """A bar that, unless told otherwise, appears only on a terminal or in a notebook."""
    if show is None:
        show = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(disable=not show, leave=False, **options)
