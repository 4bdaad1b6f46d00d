"""The one loop that generates: schedule, run, sample, record."""
