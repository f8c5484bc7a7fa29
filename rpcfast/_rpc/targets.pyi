from typing import final

BUCKET_SECONDS: tuple[float, ...]
DEFERRED_MARK: str

@final
class StartOrder: ...
