"""Other libraries that give distributions of any shape.

Each function fits one and returns its quantile function, from rows and levels to an array of shape
`(rows, levels)`. Imports are local because LightGBMLSS runs in an environment of its own.
"""

import os

import numpy as np
from properscoring import crps_ensemble
from scipy.interpolate import make_interp_spline
from scipy.special import ndtri
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import TargetEncoder

NINETEEN = np.arange(1, 20) / 20


def threads():
    return int(os.environ.get("OMP_NUM_THREADS", os.cpu_count()))


def midpoints(count):
    return (np.arange(count) + 0.5) / count


def numeric_encoder(split):
    return make_column_transformer(
        (TargetEncoder(target_type="continuous"), split.categorical),
        remainder=SimpleImputer(strategy="constant"),
    )


def category_coder(split):
    """A function that turns a table into numbers, and the positions of its categories' codes."""
    types = split.X[split.categorical].astype("category").dtypes

    def coded(X):
        if isinstance(X, np.ndarray):
            return X
        codes = {name: kind.categories.get_indexer(X[name]) for name, kind in types.items()}
        return X.assign(**codes).to_numpy(float)

    return coded, [split.X.columns.get_loc(name) for name in split.categorical]


def interpolated(quantiles, known, levels):
    """Sorted quantiles at other levels, linear in the normal score between and beyond the known."""
    quantiles = np.sort(quantiles)
    if np.array_equal(known, levels):
        return quantiles
    return make_interp_spline(ndtri(known), quantiles, k=1, axis=1)(ndtri(levels))


def quantile_forest(split):
    from quantile_forest import RandomForestQuantileRegressor

    encoder = numeric_encoder(split)
    model = RandomForestQuantileRegressor(n_jobs=threads(), random_state=0)
    model.fit(encoder.fit_transform(split.X, split.y), split.y)

    def quantiles(X, levels):
        rows = X if isinstance(X, np.ndarray) else encoder.transform(X)
        return model.predict(rows, quantiles=list(levels))

    return quantiles


def lightgbm(split, known=NINETEEN):
    """One model on its defaults for each known level."""
    import lightgbm as lgb

    coded, positions = category_coder(split)
    data = lgb.Dataset(coded(split.X), split.y, categorical_feature=positions)
    settings = {"objective": "quantile", "num_threads": threads(), "verbose": -1}
    models = [lgb.train(settings | {"alpha": level}, data) for level in known]

    def quantiles(X, levels):
        rows = coded(X)
        return interpolated(np.stack([each.predict(rows) for each in models], 1), known, levels)

    return quantiles


def spline_flow(split, stabilization="MAD", eta=0.05, lambda_l2=300):
    """LightGBMLSS on the standardised target, stopped early on a fifth of the rows."""
    import lightgbm as lgb
    import torch
    from lightgbmlss.distributions.SplineFlow import SplineFlow
    from lightgbmlss.model import LightGBMLSS

    coded, positions = category_coder(split)
    part = split.holdout()
    mean = part.y.mean()
    sd = part.y.std()
    bound = float(np.abs(split.y - mean).max() / sd * 1.05)
    flow = SplineFlow(bound=bound, stabilization=stabilization)
    model = LightGBMLSS(flow)
    training = lgb.Dataset(coded(part.X), (part.y - mean) / sd, categorical_feature=positions)
    held = training.create_valid(coded(part.X_test), (part.y_test - mean) / sd)
    settings = {"eta": eta, "lambda_l2": lambda_l2, "num_threads": threads()}
    settings |= {"max_depth": 4, "max_delta_step": 1}  # it diverges without a limit on its steps
    stop = lgb.early_stopping(30, verbose=False)
    model.train(settings, training, 400, valid_sets=[held], callbacks=[stop])

    @torch.no_grad()
    def quantiles(X, levels):
        # Its own `predict` estimates quantiles from draws. Inverting the spline is exact.
        raw = model.booster.predict(coded(X), raw_score=True) + model.start_values
        law = flow.create_spline_flow(len(raw))
        law = flow.replace_parameters(torch.tensor(raw).float(), law)[1]
        scores = torch.tensor(ndtri(levels)).float()[:, None].expand(-1, len(raw))
        return mean + sd * law.transforms[0](scores).double().numpy().T

    return quantiles


def lightgbmlss(split):
    """The best of four spline flows, by the CRPS of the rows that they stop on."""
    part = split.holdout()
    settings = [("MAD", 0.05, 300), ("MAD", 0.15, 300), ("L2", 0.05, 0), ("L2", 0.15, 30)]
    return min(
        (spline_flow(split, *each) for each in settings),
        key=lambda predict: crps_ensemble(part.y_test, predict(part.X_test, midpoints(110))).mean(),
    )


def realmlp(split):
    """Its tuned defaults, trained on the pinball loss of 50 quantiles."""
    from pytabkit import RealMLP_TD_Regressor

    known = midpoints(50)
    loss = f"multi_pinball({','.join(f'{level:g}' for level in known)})"
    encoder = SimpleImputer().set_output(transform="pandas")  # it takes no missing numbers
    numeric = split.X.columns.difference(split.categorical)
    encoder.fit(split.X[numeric])

    def filled(X):
        return X[split.categorical].astype("category").join(encoder.transform(X[numeric]))

    model = RealMLP_TD_Regressor(
        device="cpu",
        random_state=0,
        n_threads=threads(),
        train_metric_name=loss,
        val_metric_name=loss,
    )
    model.fit(filled(split.X), split.y)
    return lambda X, levels: interpolated(model.predict(filled(X)), known, levels)
