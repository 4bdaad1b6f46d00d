"""A job is a task while it runs. Each file is one way of decoding."""
