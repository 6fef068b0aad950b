"""Web addresses that carry a secret, which must reach the server and no output."""

import re
import threading
from collections import OrderedDict
from dataclasses import replace
from urllib.parse import urlsplit, urlunsplit

from tau_probe.core.image_ref import ImageRef, is_archive

_SECRET_PARAMETER = re.compile(
    r"x-amz-.*|x-goog-.*|.*signature|sig|.*token|.*secret|.*password|(api[_-]?)?key|auth.*"
    r"|awsaccesskeyid|googleaccessid|key-pair-id|policy|expires",
    re.IGNORECASE,
)
_NAMES_A_FILE = re.compile(r"\.(?!php|aspx?|jsp|cgi|ashx)\w{2,7}$", re.IGNORECASE)
_MAX_REMEMBERED = 500_000  # a bound on memory, and the largest pool that `label` takes

# Results hold an image's path without its secret, and reports, batches and the labelling page
# read images again by that path. So the latest signed URLs are remembered, in memory only.
_signed_urls: OrderedDict[str, str] = OrderedDict()
_lock = threading.Lock()


def is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def parse_given(text: str) -> ImageRef:
    """A path or URL as a user gave it. A secret in it is moved to the reference's `url`."""
    ref = ImageRef.parse(text)
    if not is_web(text):
        return ref
    member, mark, query = ref.member.partition("?")  # In `a.tar::x.jpg?sig=...` it signs the file.
    url = ref.file + mark + query
    public = public_url(url)
    if public != url:
        with _lock:
            _signed_urls[public] = url
            _signed_urls.move_to_end(public)
            if len(_signed_urls) > _MAX_REMEMBERED:
                _signed_urls.popitem(last=False)
    return replace(ref, file=public, member=member, url=url)


def request_url(ref: ImageRef) -> str:
    """The address to request. One that a user gave is used as given, and borrows no secret."""
    return ref.url or _signed_urls.get(ref.file, ref.file)


def public_url(path: str) -> str:
    """A web address without its password and signature. Anything else is returned as it is."""
    if not is_web(path) or not ("?" in path or "@" in path):
        return path
    try:
        parts = urlsplit(path)
    except ValueError:  # Reading it will report the mistake.
        return path.partition("?")[0]
    pairs = parts.query.split("&")
    kept = [pair for pair in pairs if not _SECRET_PARAMETER.fullmatch(pair.partition("=")[0])]
    # Where the path names no file, the rest of the query tells the images apart, so it stays.
    if is_archive(parts.path) or (kept != pairs and _NAMES_A_FILE.search(parts.path)):
        kept = []
    return urlunsplit(parts._replace(netloc=parts.netloc.split("@")[-1], query="&".join(kept)))


def without_secrets(message: str) -> str:
    """Another library's error, without the password or query of any URL that it quotes."""
    return re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", message)
