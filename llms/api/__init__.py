"""The HTTP side: a file for each protocol, and what they share."""
