"""`python -m degrade` is the `degrade` command."""

import sys

from degrade.cli import main

sys.exit(main())
