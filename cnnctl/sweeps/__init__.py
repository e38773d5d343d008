"""Searches a job's settings, and cross-validates it.

`search.py` is the whole sweep. It asks the `study` for settings from the `space`, and has the `runner` train
them. Trials share their data through `trial_data.py`, and their compiled steps through `loaded_steps.py`.
"""
