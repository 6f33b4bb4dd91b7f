"""Who may read the dashboard."""

from __future__ import annotations

import ipaddress
import re
import secrets
import socket
from collections.abc import Iterable

_HOST_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::\d{1,5})?")


class Guard:
    """A site that points its own name at this machine can't read runs, because its name is in `Host`."""

    def __init__(self, asked_host: str, bound_address: str, other_names: Iterable[str]) -> None:
        names = set()
        for name in other_names:
            if (plain := _name_in(name)) is None:
                raise ValueError(f"--allow-host takes a name such as proxy.example.com, not {name!r}.")
            names.add(plain)
        self._is_private = ipaddress.ip_address(bound_address).is_loopback
        self.token = None if self._is_private and not names else secrets.token_urlsafe(24)
        self._names = names | {"localhost", asked_host.lower()}
        if not self._is_private:
            self._names.add(socket.gethostname().lower())

    def knows_host(self, header: str) -> bool:
        """Any port will do, since a tunnel may change it."""
        name = _name_in(header)
        if name is None or name in self._names:
            return name is not None
        try:
            return ipaddress.ip_address(name).is_loopback or not self._is_private
        except ValueError:
            return False

    def accepts(self, token: str) -> bool:
        return self.token is None or secrets.compare_digest(ascii(token), ascii(self.token))


def _name_in(header: str) -> str | None:
    found = _HOST_HEADER.fullmatch(header.lower())
    return found[1] or found[2] if found else None
