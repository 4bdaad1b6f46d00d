"""From a cursor and its context to prompt ids, and from a raw reply to a suggestion."""
