"""Model files (`files.py` and what it calls), and ONNX graphs (`onnx_export.py`)."""
