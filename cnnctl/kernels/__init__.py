"""The kernel language, its printers, and the kernels written in it."""
