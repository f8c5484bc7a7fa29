from rpcfast._rpc.seams import Service

class ProfileService(Service):
    def __init__(self, key: int, own_name: str) -> None: ...
