"""From the user's containers to checked rows, folds and a scaled target."""
