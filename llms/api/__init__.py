"""HTTP: the plumbing that all routes share, the playground, and `routes/`."""
