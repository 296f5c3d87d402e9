"""The side of the Relax back end that imports TVM."""

import sys

if sys.version_info < (3, 11):  # noqa: UP036  (it may be the Python of a user's own build)
    raise SystemExit("the Python of a Relax build must be 3.11 or later")
