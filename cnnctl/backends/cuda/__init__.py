"""NVIDIA cards, through CuPy and cuDNN. `driver`, `nvrtc` and `staging` need neither."""
