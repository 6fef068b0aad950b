"""A probe that keeps a model's own head must show it images as its own preprocessing does."""

from tau_probe.core.arguments import argument
from tau_probe.core.errors import require
from tau_probe.encode.encoder import Encoder


def with_own_framing(encoder: Encoder, *, has_stored: bool) -> Encoder:
    """`has_stored` says that some features are already made, and so cannot be framed again."""
    own = encoder.as_its_model_sees()
    made, wanted = encoder.spec.preprocessing.framing, own.spec.preprocessing.framing
    if not has_stored:
        return own
    require(
        made == wanted,
        f"These features were made with {argument('resize', made)}, which is not how the model "
        f"sees an image, so some labels would differ from its own. Embed again with "
        f"{argument('resize', wanted)}, or pass {argument('resize', made)} to keep them.",
    )
    return encoder
