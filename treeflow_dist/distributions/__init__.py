"""What a fitted model returns, and one wrapper for each kind of support."""
