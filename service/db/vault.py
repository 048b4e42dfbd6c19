"""Encrypts secrets, so that the database and its backups never hold one in the clear."""

import base64
import hashlib

from cryptography.fernet import Fernet, InvalidToken


class Vault:
    """Seals values as Fernet tokens, which name their own format and show any tampering."""

    def __init__(self, key: str) -> None:
        self._fernet = Fernet(base64.urlsafe_b64encode(hashlib.sha256(key.encode()).digest()))

    def seal(self, value: str) -> str:
        return self._fernet.encrypt(value.encode()).decode()

    def open(self, sealed: str) -> str | None:
        """The value, or None if it was sealed under another key."""
        try:
            return self._fernet.decrypt(sealed).decode()
        except InvalidToken:
            return None
