"""NVIDIA cards. Only `backend` and `plans` need one: the rest runs, and is tested, anywhere."""
