from typing import final

@final
class Placement:
    io_thread: int
