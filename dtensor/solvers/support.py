"""Which method takes which kind of input and which options."""

from collections.abc import Iterable

_SUPPORTED = {
    ("tucker", "auto"): {"gaps", "sparse input", "nonnegative", "max_error", "init", "ridge"},
    ("tucker", "hosvd"): {"sparse input", "max_error"},
    ("tucker", "hooi"): {"sparse input", "max_error", "init"},
    ("tucker", "one-pass"): {"sparse input"},
    ("tucker", "singleshot"): {"sparse input", "nonnegative", "init"},
    ("tucker", "singleshot-inexact"): {"sparse input", "nonnegative", "init"},
    ("cp", "auto"): {"gaps", "sparse input", "nonnegative", "ridge", "l1", "fixed", "init"},
    ("cp", "als"): {"gaps", "sparse input", "nonnegative", "ridge", "l1", "fixed", "init"},
    ("cp", "sketched"): {"sparse input", "init"},
    ("cp", "mwu"): {"sparse input", "init"},
}
_EXCLUSIVE = {
    "tucker": [
        ("nonnegative", "gaps"),
        ("nonnegative", "max_error"),
        ("nonnegative", "ridge"),
        ("max_error", "scale"),
    ],
    "cp": [],
}


def refusal(kind: str, method: str, needs: Iterable[str]) -> str | None:
    """Why the method cannot do what is needed, if it cannot."""
    needs = set(needs)
    for need in sorted(needs - _SUPPORTED[kind, method] - {"scale"}):
        able = [repr(m) for (k, m), known in _SUPPORTED.items() if k == kind and need in known]
        return f"method={method!r} does not support {need}. Use {' or '.join(able)}."
    for first, second in _EXCLUSIVE[kind]:
        if first in needs and second in needs:
            return f"dt.{kind} does not support {first} together with {second}."
    return None
