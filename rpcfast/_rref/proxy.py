from rpcfast._rref.reference import Proxy as Proxy
