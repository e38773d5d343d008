"""Finds faults in a data set, from the features that a pretrained network gives to its images.

`features.py` computes them. `labels.py` finds the labels that they contradict, with the probe in `ridge.py`.
`neighbours.py` finds near-duplicates and outliers. `findings.py` runs all three searches.
"""
