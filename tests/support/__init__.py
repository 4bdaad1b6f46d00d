"""Helpers for the tests. The benchmarks borrow the servers and the stand-ins."""

from pathlib import Path

PROJECT = Path(__file__).parents[2]
