"""Devices: each holds memory, lowers ops to launches and runs them."""
