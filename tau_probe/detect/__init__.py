"""From Embeddings to Scores. A Detector is a fitted Model and its Calibration."""
