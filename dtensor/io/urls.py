"""Keeping the credentials in a URL out of everything that is shown or saved."""

import logging
import re

_USER = re.compile(r"(?<=://)(?:[^/\s:]*:(?!\d+[/?]|/)[^\s?]*|[^/\s]*)@")
# Messages of drivers quote a query with or without the rest of its URL.
_QUERY = re.compile(r"(?<=[\w/])\?(?:(?!::)[^\s'\"])*[^\s'\":,.)>]")
_SIGNED = re.compile(r"://[^/\s]*@|://\S*[?&][\w-]*(token|sig|key|secret|pass|cred|auth)", re.I)


def redacted(text: object) -> str:
    """`text` without the user, password and query of any URL in it.

    >>> redacted("zip::https://me:secret@host/x.zip?token=secret is gone")
    'zip::https://host/x.zip is gone'
    """
    return _QUERY.sub("", _USER.sub("", str(text)))


def is_signed(text: object) -> bool:
    """Whether free text, whose ordinary links must stay whole, has a URL with credentials."""
    return isinstance(text, str) and bool(_SIGNED.search(text))


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args, record.exc_info = redacted(record.getMessage()), (), None
    return True


for _name in ("", ".http", ".cached", ".caching"):  # fsspec logs each URL that it fetches for us
    logging.getLogger(f"fsspec{_name}").addFilter(_redact_record)
