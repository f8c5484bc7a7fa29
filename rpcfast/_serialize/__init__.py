"""Values and code to bytes, and back."""
