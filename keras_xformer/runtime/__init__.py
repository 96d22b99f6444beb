"""Opening and running exported files. Imports no Keras."""

import os

# onnxruntime would report to its makers, from threads of its own and through the temporary folder.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
