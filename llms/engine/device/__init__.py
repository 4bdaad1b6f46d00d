"""Sampling for logits that are on a GPU: all of a step's rows in one call, with one wait. It imports torch."""
