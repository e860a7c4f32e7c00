"""`python -m tightkv`, the same as the `tightkv` command."""

import sys

from tightkv._cli import main

sys.exit(main())
