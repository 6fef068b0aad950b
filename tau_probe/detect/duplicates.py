"""The names under which `splits` and `fitted_images` import from `core.duplicates`."""

from tau_probe.core.duplicates import duplicates_of_known as copies_among
from tau_probe.core.duplicates import near_duplicate_groups as scenes

__all__ = ["copies_among", "scenes"]
