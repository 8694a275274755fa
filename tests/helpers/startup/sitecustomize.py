"""Python runs this first in each process that a test starts; conftest.py puts it on the path."""

import gc

# At the usual threshold, the collector walks torch and transformers many times as they load.
gc.set_threshold(50_000)
