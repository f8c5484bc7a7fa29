from typing import final

from rpcfast._wire.ring import Doorbell

@final
class Placement:
    io_thread: int

@final
class Spinner:
    placement: Placement
    def __init__(
        self, signal_fd: int, doorbell: Doorbell, is_enabled: bool, has_quota: bool
    ) -> None: ...
