"""Tensors, traced formulas and the two ops that every network expands into."""
