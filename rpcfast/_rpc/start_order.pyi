from typing import final

@final
class StartOrder: ...
