"""Text to tokens and back, and the filters that outgoing text passes through."""
