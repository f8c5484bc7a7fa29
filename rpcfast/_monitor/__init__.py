"""What runs inside a group to answer `rpcfast.monitor`."""
