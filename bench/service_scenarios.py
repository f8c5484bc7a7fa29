"""A method of a service with two replicas, beside the same method of an RRef."""

import rpcfast as rpc


class Adder:
    def add(self, number):
        return number + 1


def two_replicas(workers, **settings):
    return rpc.start_service(f"adder {settings}", Adder, on=workers, replicas=2, **settings)


def one_rref(workers, **_settings):
    return rpc.remote(workers[0], Adder)


def methods(make, clock):
    def in_flight(target):
        return rpc.futures.wait_all([target.rpc_async().add(1) for _ in range(1000)])

    figures = {}
    with rpc.LocalCluster(2) as workers:
        for suffix, settings in ("", {}), (", with `retries`", {"retries": 1}):
            target = make(workers, **settings)
            one = clock.median(lambda target=target: target.rpc_sync().add(1), 2)
            many = clock.median(lambda target=target: in_flight(target), [2] * 1000)
            figures[f"Small call{suffix}"] = one
            figures[f"1,000 calls in flight, each{suffix}"] = many / 1000
    return figures
