"""The task-independent training loop and the ONNX export."""
