"""Plugs observation into a worker."""

from rpcfast._rpc.agent import PROFILE, Agent
from rpcfast.profiler._interceptors import ProfilePlugin


def profile_plugin(agent: Agent) -> ProfilePlugin:
    return ProfilePlugin(PROFILE, agent.own.name)
