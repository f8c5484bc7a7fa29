"""How a thread waits for the next frame, and on which core."""
