"""Which fit a checkpoint belongs to: its data and its settings."""

import hashlib
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np

from dtensor.blocked import fingerprint
from dtensor.blocked.sources import Source
from dtensor.blocked.tasks import arrays_in

_ALIASES = {"ranks": "rank"}


def in_words(settings: Mapping[str, Any]) -> dict[str, str]:
    """Each setting as text. Those held by a dataclass stand under their own names."""
    words: dict[str, str] = {}
    for name, value in settings.items():
        if is_dataclass(value):
            for field, text in in_words(vars(value)).items():
                words[f"{name}.{field}" if field in words else field] = text
        else:
            words[_ALIASES.get(name, name)] = _text(value)
    return words


def _text(value: Any) -> str:
    if arrays := list(arrays_in(value)):
        digest = hashlib.sha256(repr(list(value) if isinstance(value, Mapping) else "").encode())
        for array in arrays:  # rounded, since they have been normalised by this machine's BLAS
            fraction, exponent = np.frexp(array)
            digest.update(np.ldexp(fraction.round(6), exponent).astype("<f8").tobytes())
        return f"<arrays {digest.hexdigest()[:12]}>"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_text, value))})"
    value = value.item() if isinstance(value, np.generic) else value
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def identify(source: Source, settings: Mapping[str, Any]) -> dict[str, Any]:
    """This reads a few chunks."""
    content = fingerprint.content(source)
    return {
        "settings": in_words(settings),
        "layout": in_words(fingerprint.layout(source)),
        "content": content if isinstance(content, str) else content.tolist(),
    }


def difference(saved: Mapping[str, Any], source: Source, settings: Mapping[str, Any]) -> str | None:
    """How a saved identity differs from this fit's. The data is read only if all else agrees."""
    for what, old, new in (
        ("other data", saved["layout"], in_words(fingerprint.layout(source))),
        ("other settings", saved["settings"], in_words(settings)),
    ):
        if names := [name for name in old if new.get(name, old[name]) != old[name]]:
            was, now = (", ".join(f"{n}={side[n]:.80}" for n in names) for side in (old, new))
            return f"{what}: it has {was}, and this call has {now}"
    old = saved["content"]
    if isinstance(old, str) != source.local:
        return f"other data: a tensor {'in memory' if isinstance(old, str) else 'read in chunks'}"
    if not fingerprint.same_content(old, fingerprint.content(source), source):
        return "other data: the values differ"
    return None
