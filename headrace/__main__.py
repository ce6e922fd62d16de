"""`python -m headrace`, the same as the `headrace` command."""

import sys
from pathlib import Path

# `-m` puts the working directory first, where a user's own engine.py would hide ours.
if not sys.flags.safe_path:
    sys.path[0] = str(Path(__file__).parent.parent)

from deployments.cli.main import main

main()
