import zmq

def serve_authentication(
    socket: zmq.Socket[bytes], client_keys: bytes, password: bytes
) -> None: ...
