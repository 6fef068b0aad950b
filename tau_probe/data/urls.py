"""URLs that carry a secret, which must reach the server and no output."""

import re
from urllib.parse import urlsplit, urlunsplit

_SECRET = re.compile(
    r"x-amz-.*|x-goog-.*|.*signature|sig|.*token|.*secret|.*password|(api[_-]?)?key|auth.*"
    r"|awsaccesskeyid|googleaccessid|key-pair-id|policy|expires",
    re.IGNORECASE,
)
_NAMES_A_FILE = re.compile(r"\.(?!php|aspx?|jsp|cgi|ashx)\w{2,7}$", re.IGNORECASE)
_ARCHIVE = re.compile(r"\.(tar|tar\.gz|tgz|zip|parquet)$", re.IGNORECASE)


class SignedUrl(str):
    """Reads, prints and is stored as the URL without its secret. Only `full` has that."""

    full: str


def signed(public: str, full: str) -> str:
    url = SignedUrl(public)
    url.full = full
    return url


def full_url(path: str) -> str:
    return path.full if isinstance(path, SignedUrl) else path


def is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def concealed(path: str) -> str:
    """A web address without its password and signature. Anything else is returned as it is."""
    if isinstance(path, SignedUrl) or not is_web(path) or not ("?" in path or "@" in path):
        return path
    try:
        parts = urlsplit(path)
    except ValueError:  # Reading it will say so.
        return path.partition("?")[0]
    pairs = parts.query.split("&")
    kept = [pair for pair in pairs if not _SECRET.fullmatch(pair.partition("=")[0])]
    # Where the path names no file, the rest of the query tells the images apart.
    if _ARCHIVE.search(parts.path) or (kept != pairs and _NAMES_A_FILE.search(parts.path)):
        kept = []
    public = urlunsplit(parts._replace(netloc=parts.netloc.split("@")[-1], query="&".join(kept)))
    return path if public == path else signed(public, path)


def without_secrets(message: str) -> str:
    """Another library's error, which may quote the URL."""
    return re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", message)
