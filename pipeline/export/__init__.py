"""The served model: one ONNX graph, the code that feeds it, and an MLflow wrapper."""
