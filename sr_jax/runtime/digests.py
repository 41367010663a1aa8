"""Digests that name things, and tell whether they have changed."""

import hashlib
import json


def of_json(value: object) -> str:
    """The SHA-256 of a JSON value, in 64 hexadecimal digits."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
