"""From a request to a task, behind one call: `Preparer.prepare`."""
