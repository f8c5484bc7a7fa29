"""`python -m rpcfast` is the `rpcfast` command."""

import sys

from rpcfast.cli import main

if __name__ == "__main__":
    sys.exit(main())
