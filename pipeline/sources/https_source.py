"""Downloads the model that an https:// address names."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlsplit

from pipeline.cache.entries import Store
from pipeline.core.credentials import USER_INFO, without_credentials, without_secrets
from pipeline.core.errors import InputError
from pipeline.core.process import Progress
from pipeline.sources.model_storage import (
    MODEL_FILE,
    check_pin,
    is_disk_error,
    stored_model,
)

if TYPE_CHECKING:
    from urllib.request import OpenerDirector


def fetch_url(url: str, sha256: str | None, store: Store, progress: Progress) -> tuple[Path, str]:
    """Returns the downloaded file and its sha256. The store knows it by that checksum, which is required."""
    shown = without_secrets(url)
    if not sha256:
        raise InputError(f"'{shown}' needs a checksum.", "add model.sha256=<the file's sha256>.")

    def make(folder: Path) -> dict[str, str]:
        _download(url, folder / MODEL_FILE, progress)
        check_pin(folder / MODEL_FILE, shown, sha256)
        return {"model": shown}

    return stored_model(store, sha256, make)


def _download(url: str, path: Path, progress: Progress) -> None:
    """Downloads a URL to a file.

    urllib trusts the system's certificates and proxies, as a company's network needs. Clients on requests do not.
    """
    import http.client

    address = quote(without_credentials(url), safe="%/:=&?~#+!$,;'@()*[]")
    try:
        with _opener(url).open(address, timeout=30) as response, path.open("wb") as file:
            total = response.length
            while file.write(response.read(1 << 20)):
                progress(f"downloading from {urlsplit(address).hostname}", file.tell(), total)
            if response.length:
                raise ConnectionError(f"the download was cut short after {file.tell()} of {total} bytes")
    except (OSError, ValueError, http.client.HTTPException) as error:
        if is_disk_error(error):
            raise
        cut_short = isinstance(error, http.client.IncompleteRead)
        reason = re.sub(r"\?\S+", "", "the download was cut short" if cut_short else str(error))
        # Not chained, since a logged cause could hold a signed URL's query.
        raise InputError(
            f"cannot download '{without_secrets(url)}': {reason}.", "check the URL and the network, and try again."
        ) from None


def _opener(url: str) -> OpenerDirector:
    """Returns a client that sends the URL's user and password to that URL's host and port, and to no other."""
    import urllib.request

    passwords = urllib.request.HTTPPasswordMgrWithPriorAuth()
    if match := USER_INFO.match(url, len("https")):
        user, _, password = map(unquote, match[2].partition(":"))
        parts = urlsplit(without_credentials(url))
        # Without a port, the password would follow a redirect to plain HTTP on the same host.
        origin = f"https://{parts.netloc}{'' if parts.port else ':443'}/"
        passwords.add_password(None, origin, user, password, is_authenticated=True)
    return urllib.request.build_opener(urllib.request.HTTPBasicAuthHandler(passwords))
