"""`TreeFlow`, the recipe that fits it, and its file."""
