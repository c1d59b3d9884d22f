"""The built-in featurizers."""
