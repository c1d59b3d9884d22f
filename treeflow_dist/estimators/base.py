"""What the estimators share: scikit-learn's checks of X, and its conventions for seeds."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from ..data.frames import as_array, read_frame
from ..data.matching import column_names


class TableEstimator(BaseEstimator):
    """An estimator that takes tables as they are, and keeps what it fits in `model_`."""

    random_state: Any

    # Groups that were passed and then ignored would make the held-out rows look too easy.
    __metadata_request__fit = {"groups": True}

    def _checked(self, X: Any, reset: bool = False) -> Any:
        """Arrays get scikit-learn's checks. Tables keep their types, and are matched by name."""
        if not reset:
            check_is_fitted(self)
        if isinstance(X, pd.DataFrame) or column_names(X):
            if reset:
                names = list(read_frame(X).columns)
                self.n_features_in_ = len(names)
                self.feature_names_in_ = np.array(names, dtype=object)
            return X
        return validate_data(
            self, unmasked(X), reset=reset, accept_sparse="csr", dtype=None, ensure_all_finite=False
        )

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**30))

    def _require_target(self, y: Any) -> None:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.input_tags.string = True
        return tags


def unmasked(values: Any) -> Any:
    """Masked entries as missing ones. scikit-learn's checks would use the hidden values."""
    return as_array(values) if isinstance(values, np.ma.MaskedArray) else values
