"""Calls: packing them, making them and serving them. Plugins plug in through `plugins`."""
