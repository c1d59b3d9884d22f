"""Experts are cross-fitted point predictors. Their blend is the anchor."""
