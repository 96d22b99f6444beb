"""Python runs this first in each process that a test starts, to make the start quicker."""

import atexit
import gc
import os
import sys

# The frameworks make millions of objects, which the collector would walk over again and again.
gc.set_threshold(50_000, 20, 20)
atexit.register(gc.freeze)

# Keras and TensorFlow import these if they find them, though a plain install has none.
sys.modules.update(dict.fromkeys(os.environ.get("ABSENT_MODULES", "").split()))
