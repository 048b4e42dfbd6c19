"""The settings that the service is started with."""

import re
from pathlib import Path
from typing import Literal

from pydantic import Field, SecretStr, field_validator
from pydantic_settings import SettingsConfigDict

from shoal import wire
from shoal.service.limits import Limits
from shoal.service.oidc_settings import OidcSettings

LogFormat = Literal["text", "json"]


class Settings(Limits, OidcSettings):
    """A setting that is not passed is read from the environment: `home` from `SHOAL_HOME`, and so on."""

    model_config = SettingsConfigDict(env_prefix="SHOAL_", env_ignore_empty=True, hide_input_in_errors=True)

    home: Path = Path("~/.shoal")
    database: str | None = Field(None, description="A URL. Defaults to SQLite in the home.")
    storage: str | None = Field(None, description="A directory or an s3:// URL. Defaults to one in the home.")
    ray: str | None = Field(None, description="An existing cluster's address. Defaults to one of its own.")
    nodes: int = Field(1, ge=1, description="How many local nodes its own cluster has.")
    slots: int | None = Field(None, ge=1, description="One-CPU workers on each of those nodes.")
    policy: str | None = Field(None, description="Replaces the stored policy, which is `shoal` at first.")
    pools: list[wire.Pool] | None = Field(None, description="Replaces the stored pools. JSON.")
    admin_token: SecretStr | None = None
    metrics_token: SecretStr | None = Field(None, description="Good for `/metrics` alone.")
    secrets_key: SecretStr | None = Field(None, description="Encrypts secrets. Defaults to one in the home.")
    public_url: str | None = Field(None, description="The address at which users reach the server.")
    webhook_proxy: SecretStr | None = Field(None, description="An HTTP proxy that notifications go through.")
    log_format: LogFormat = "text"
    history_days: float | None = Field(
        None, gt=0, allow_inf_nan=False, description="How long a finished job's logs and metrics are kept."
    )
    upload_grace_s: float = Field(
        86400, ge=1, allow_inf_nan=False, description="How long an upload that nothing uses is kept."
    )
    spot_notices: Literal["aws", "gcp", "azure"] | None = Field(
        None, description="Whose notices to watch for."
    )
    metadata_url: str | None = Field(
        None, description="Where to ask for them, if not at the cloud's address."
    )
    idle_block_s: float = Field(60, ge=0, description="How long a block is kept for its tenant's next job.")
    usage_half_life_s: float = Field(3600, gt=0, description="How fast a tenant's past usage is forgotten.")

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return home.expanduser().resolve()

    @field_validator("pools")
    @classmethod
    def _distinct(cls, pools: list[wire.Pool] | None) -> list[wire.Pool] | None:
        if pools and len({pool.name for pool in pools}) < len(pools):
            raise ValueError("two pools have the same name")
        return pools

    @field_validator("admin_token", "metrics_token", "secrets_key")
    @classmethod
    def _trimmed(cls, token: SecretStr | None) -> SecretStr | None:
        """Strips a secret, since one that was made from a file often ends in a newline."""
        if token is None:
            return None
        if not (text := token.get_secret_value().strip()):
            raise ValueError("the token is blank")
        return SecretStr(text)

    @field_validator("public_url", "webhook_proxy")
    @classmethod
    def _http(cls, url: str | SecretStr | None) -> str | SecretStr | None:
        text = url.get_secret_value() if isinstance(url, SecretStr) else url
        if text is not None and not re.fullmatch(r"https?://[^\s/?#|<>]+/?", text):
            raise ValueError("give a URL that begins with http:// or https://, without a path or a query")
        return url

    @property
    def database_url(self) -> str:
        return self.database or f"sqlite:///{self.home / 'shoal.db'}"

    @property
    def storage_url(self) -> str:
        if self.storage is None:
            return str(self.home / "storage")
        return self.storage if "://" in self.storage else str(Path(self.storage).expanduser().resolve())
