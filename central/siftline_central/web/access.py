"""Who may use the dashboard: the token, and the sessions of browsers that have shown it."""

import hmac
import secrets
from dataclasses import dataclass
from pathlib import Path

from siftline_common.database import write_private
from siftline_common.errors import InputError
from siftline_common.web_guard import same_secret

TOKEN_FILE = "dashboard.token"
SESSION_S = 30 * 86400
_SHORTEST_TOKEN = 16


def project_token(folder: Path) -> str:
    """The project's token, which is made if there is none."""
    path = folder / TOKEN_FILE
    if not path.exists():
        write_private(path, f"{secrets.token_urlsafe(32)}\n".encode())
    path.chmod(0o600)
    token = path.read_text("utf-8-sig", errors="replace").strip()
    if len(token) < _SHORTEST_TOKEN or not all("!" <= letter <= "~" for letter in token):
        raise InputError(
            f"{path}: a token is at least {_SHORTEST_TOKEN} ASCII characters without spaces; "
            "delete the file to have a new one made"
        )
    return token


@dataclass(frozen=True, repr=False)
class Access:
    """Without a `token`, all are let in. `hosts` are the names by which the server is reached."""

    token: str | None
    hosts: tuple[str, ...] = ()

    def accepts_token(self, token: str) -> bool:
        return self.token is None or same_secret(token, self.token)

    @property
    def cookie(self) -> str:
        """Browsers share cookies between ports, so each project needs a name of its own."""
        return f"siftline-{self._sign('cookie')[:8]}"

    def new_session(self, wall: float) -> str:
        """It is signed with the token, and so outlives a restart but not a change of token."""
        until = str(int(wall) + SESSION_S)
        return f"{until}.{self._sign(until)}"

    def accepts_session(self, session: str, wall: float) -> bool:
        until, _, signature = session.partition(".")
        return same_secret(signature, self._sign(until)) and wall < int(until)

    def _sign(self, text: str) -> str:
        return hmac.new((self.token or "").encode(), text.encode(), "sha256").hexdigest()
