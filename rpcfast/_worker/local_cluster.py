"""Goes when services import this from its own module."""

from rpcfast._config.checks import check_count as check_count
