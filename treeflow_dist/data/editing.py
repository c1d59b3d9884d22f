"""Select and overwrite the rows of an encoded table."""

from dataclasses import replace

import numpy as np
import pandas as pd
from torch import Tensor

from .schema import Table


def take(table: Table, rows: np.ndarray) -> Table:
    return replace(
        table, numbers=table.numbers[rows], codes=table.codes[rows], frame=table.frame[rows]
    )


def overwrite(table: Table, numbers: Tensor, codes: Tensor | None = None) -> Table:
    """The table with other cells. Its raw columns follow, since a featurizer may read those."""
    codes = table.codes if codes is None else codes
    columns = dict(table.frame.columns)
    same = (numbers == table.numbers) | (numbers.isnan() & table.numbers.isnan())
    for position in np.flatnonzero(~same.all(0).numpy()):
        field = table.schema.numeric[position]
        values = numbers[:, position].detach().numpy()
        if field.kind == "number":
            columns[field.name] = values
        elif field.kind == "time":
            seconds = (values + field.origin).clip(-9e9, 9e9)
            columns[field.name] = pd.to_datetime(seconds, unit="s").to_numpy()
    for position in np.flatnonzero((codes != table.codes).any(0).numpy()):
        field = table.schema.categories[position]
        new = codes[:, position].numpy()
        levels = np.array([None, *field.levels], dtype=object)[new]
        kept = new == table.codes[:, position].numpy()
        columns[field.name] = np.where(kept, np.asarray(columns[field.name], dtype=object), levels)
    return replace(table, numbers=numbers, codes=codes, frame=replace(table.frame, columns=columns))
