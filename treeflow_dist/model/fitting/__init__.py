"""Fitting: a function from observations to fitted parts. `steps` lists what it does."""
