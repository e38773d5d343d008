"""Loop templates for GPUs, shared by CUDA and OpenCL.

Neighbouring threads touch neighbouring memory, up to 16 bytes each. Work is split by its shape and the
device's limits, never by the number of its cores, and nothing is added atomically.
"""
