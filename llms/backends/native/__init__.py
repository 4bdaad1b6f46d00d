"""Decoders on a CPU: a step is a list of stages, which a pool of threads runs in compiled code."""
