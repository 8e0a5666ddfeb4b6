"""The runtimes that results are verified on besides ONNX Runtime, one to a file."""
