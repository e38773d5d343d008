"""Training on several workers.

One process leads: it runs the ordinary loop on a `RemoteTrainer`, whose writes, runs and reads become
commands that every `Worker` carries out. Only `crew` and what imports it load MPI.
"""
