"""What a featurizer takes and gives, and the nets that read its features."""

from .contract import Examples, Features, Featurizer, Sizes

__all__ = ["Examples", "Features", "Featurizer", "Sizes"]
