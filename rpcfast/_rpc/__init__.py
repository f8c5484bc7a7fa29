"""Calls: packing them, making them and serving them. Services plug in through `seams`."""
