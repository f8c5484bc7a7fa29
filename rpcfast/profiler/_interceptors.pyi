from rpcfast._rpc.plugins import Plugin

class ProfilePlugin(Plugin):
    def __init__(self, key: int, own_name: str) -> None: ...
