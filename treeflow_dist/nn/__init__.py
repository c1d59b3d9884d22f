"""Layers, the optimiser and the training loop."""
