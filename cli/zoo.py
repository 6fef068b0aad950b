"""`zoo`."""

from tau_probe.core.zoo import aliases, recipes
from .terminal import print_table


def zoo() -> None:
    """List the backbone aliases and training recipes."""
    backbones = [(name, entry["backbone"], entry["about"]) for name, entry in aliases().items()]
    print_table(["alias", "backbone", ""], backbones)
    print()
    print_table(["recipe", ""], [(name, entry["about"]) for name, entry in recipes().items()])
