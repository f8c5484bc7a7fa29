"""Keys, authentication and encryption."""
