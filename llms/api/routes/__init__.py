"""One file for each protocol. Each lists its `ENDPOINTS`."""
