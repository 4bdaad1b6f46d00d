"""Frozen data: server settings, generation options, and one file for each family of models."""
