"""A trained model behind raw ids: as a SavedModel, as ONNX, and in Python."""
