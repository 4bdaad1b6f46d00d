"""transformers' own modules, on any device."""
