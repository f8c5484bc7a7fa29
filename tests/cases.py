"""Lets the cases of one script fail one by one, by name, though the script runs only once.

The script defines functions named `case_...`, and gives them to `report`. A module-scoped fixture
returns its output, and a test that is parametrized by `names_in(source)` calls `check` on that.
"""

import json
import os
import re
import traceback


def report(*cases):
    for case in cases:
        failure = None
        try:
            case()
        except Exception:
            failure = traceback.format_exc()
        # In one write, since several processes may share the output.
        os.write(1, f"\nCASE {case.__name__} {json.dumps(failure)}\n".encode())


def cases_in(variables):
    return [value for name, value in variables.items() if name.startswith("case_")]


def names_in(source):
    return re.findall(r"def case_(\w+)", source)


def check(output, name):
    failures = [json.loads(each) for each in re.findall(rf"^CASE case_{name} (.*)", output, re.M)]
    assert failures, f"It did not run:\n{output}"
    assert not any(failures), "\n".join(filter(None, failures))
