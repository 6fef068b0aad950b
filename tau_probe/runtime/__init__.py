"""Running a backbone: devices, precision, torch, ONNX Runtime and OpenVINO."""
