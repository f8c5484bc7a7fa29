class CalleeState:
    batches: int
    open_streams: int
