"""What a server does apart from HTTP: its model, keys, accounting, metrics and BentoML's processes."""
