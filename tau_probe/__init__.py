"""Uncertainty for frozen image backbones. The names in `__all__` are the public interface."""

import os

import lazy_loader

# These dependencies report usage unless told not to, and read the setting when imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

# The stub lists the names. Each is imported on first use, so `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
