"""From the hub or a folder into the Bento store, and back out as a checkpoint."""
