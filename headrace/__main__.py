"""`python -m headrace`, the same as the `headrace` command."""

import sys
from pathlib import Path

# `python -m` puts the working directory first on `sys.path`. A user's own engine.py there
# would shadow Headrace's `engine` package, so that entry is replaced.
if not sys.flags.safe_path:
    sys.path[0] = str(Path(__file__).parent.parent)

from deployments.cli.main import main

main()
