"""Flows turn a context into a law: an increasing map from a residual to a normal score."""
