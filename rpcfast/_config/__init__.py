"""Settings and identities, which every layer may read."""
