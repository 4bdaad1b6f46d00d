"""What knows about code: how much context fits around a cursor, and where a suggestion ends."""
