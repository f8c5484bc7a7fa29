"""Frame formats and link protocols, with no I/O."""
