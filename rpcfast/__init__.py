"""Fast calls between Python processes."""
