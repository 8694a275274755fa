"""`python -m fewbits`, which is also how torchrun starts the command."""

import sys

from fewbits.cli.main import main

sys.exit(main())
