"""Writing a QDQ model in the format of a runtime that does not read ONNX, with the same integers and scales."""
