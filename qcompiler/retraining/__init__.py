"""What stands behind `to_torch`, `prepare_qat`, `to_onnx` and `finetune`. It needs torch."""
