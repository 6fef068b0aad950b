"""Words in the space of a CLIP backbone's features."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.errors import TauProbeError, brief, require
from tau_probe.core.files import PathLike

PROMPT = "a photo of a {}."
# Bounds on the time and memory that a file of words can take.
MAX_WORDS = 5000
_MAX_FILE_BYTES = 2**20
_WORDS_AT_ONCE = 64

TextEncoder = Callable[[list[str]], tuple[Tensor, float]]  # embeddings, and the logit scale


@dataclass(frozen=True)
class Vocabulary:
    """Names a group of images by the word with the highest mean cosine to them."""

    words: list[str]
    embedded: Tensor

    @classmethod
    def read(cls, path: PathLike, encode: TextEncoder) -> "Vocabulary":
        """From a UTF-8 file with a word or phrase on each line."""
        try:
            with Path(path).expanduser().open("rb") as file:
                content = file.read(_MAX_FILE_BYTES + 1)
            require(len(content) <= _MAX_FILE_BYTES, f"{path} is over 1 MB: list fewer words.")
            text = content.decode("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise TauProbeError(
                f"Cannot read the words in {path}: {brief(error)}. Give UTF-8 text, a word a line."
            ) from error
        words = distinct_words(text.splitlines())
        return cls(words, embed_words(words, encode)[0])

    def name(self, features: Tensor) -> str:
        """`features` [N, D] are the group's, from the backbone that embedded the words."""
        return self.words[int((self.embedded @ F.normalize(features).mean(0)).argmax())]


def distinct_words(words: Iterable[str]) -> list[str]:
    cleaned = [word.replace("_", " ").strip() for word in words]
    kept = list(dict.fromkeys(word for word in cleaned if word))
    require(0 < len(kept) <= MAX_WORDS, f"Give 1 to {MAX_WORDS:,} words, not {len(kept):,}.")
    return kept


def embed_words(words: Sequence[str], encode: TextEncoder) -> tuple[Tensor, float]:
    """Unit embeddings [W, D] of each word in the prompt, and the model's logit scale."""
    prompts = [PROMPT.format(word.replace("_", " ")) for word in words]
    starts = range(0, len(prompts), _WORDS_AT_ONCE)
    parts = [encode(prompts[start : start + _WORDS_AT_ONCE]) for start in starts]
    return F.normalize(torch.cat([embedded for embedded, _ in parts])), parts[0][1]
