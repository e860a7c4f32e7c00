"""The speed of one layer and of a Transformers model, beside PyTorch and ONNX Runtime."""
