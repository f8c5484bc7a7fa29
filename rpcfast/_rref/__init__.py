"""Remote references: the handle, the value at its owner, and the count of who holds it."""
