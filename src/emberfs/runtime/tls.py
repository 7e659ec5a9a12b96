"""TLS settings, as the environment gives them."""

import codecs
import os
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from emberfs.errors import SetupError

CA_VARIABLE = "EMBERFS_TLS_CA"
CERT_VARIABLE = "EMBERFS_TLS_CERT"
KEY_VARIABLE = "EMBERFS_TLS_KEY"
MAX_FILE_BYTES = 4 << 20


@dataclass(frozen=True, slots=True)
class Tls:
    """Absolute paths of PEM files. With none, traffic is plain; a client needs only `ca`."""

    ca: str = ""
    cert: str = ""
    key: str = ""

    @classmethod
    def from_environment(cls) -> "Tls":
        values = [
            os.environ.get(name, "").strip() for name in (CA_VARIABLE, CERT_VARIABLE, KEY_VARIABLE)
        ]
        return cls(*(value and os.path.abspath(os.path.expanduser(value)) for value in values))

    def __bool__(self) -> bool:
        return bool(self.ca or self.cert or self.key)

    def authorities(self) -> str:
        if not self.ca:
            raise SetupError(
                "TLS needs the certificate of the authority that signed the services'; "
                f"name it in {CA_VARIABLE} or --tls-ca"
            )
        return _read_pem(self.ca, "CERTIFICATE")

    def client_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        try:
            context.load_verify_locations(cadata=self.authorities())
        except ssl.SSLError:
            raise SetupError(f"{self.ca} holds a damaged certificate; copy it again") from None
        return context

    def server_context(self) -> ssl.SSLContext:
        if not self.cert:
            raise SetupError(
                f"a service with TLS needs a certificate; set {CERT_VARIABLE} and {KEY_VARIABLE}, "
                f"or unset {CA_VARIABLE} to do without TLS"
            )
        key = self.key or self.cert

        def refuse_to_prompt() -> NoReturn:
            raise SetupError(f"{key} has a passphrase; remove it with `openssl pkey`")

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        # gRPC offers only h2, and frames nothing. A scraper offers both, and needs the first.
        context.set_alpn_protocols(["http/1.1", "h2"])
        pem = _read_pem(self.cert, "CERTIFICATE") + "\n" + _read_pem(key, "PRIVATE KEY")
        # OpenSSL takes these only from a file, and the key must not reach a disk.
        with open(os.memfd_create("tls"), "w") as file:
            file.write(pem)
            file.flush()
            try:
                context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", None, refuse_to_prompt)
            except ssl.SSLError:
                raise SetupError(
                    f"{key} is not the key of {self.cert}, or one of them is damaged; "
                    "name a matching pair"
                ) from None
        return context


def _read_pem(path: str, kind: str) -> str:
    try:
        with Path(path).open("rb") as file:
            raw = file.read(MAX_FILE_BYTES)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}; name a PEM file") from None
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = raw.decode("utf-16" if wide else "utf-8-sig", errors="ignore")
    if f"{kind}-----" not in text:
        raise SetupError(f"{path} holds no {kind.lower()} in PEM form; name a file that does")
    # Comments between certificates need not be ASCII, but Python takes nothing else.
    lines = text.encode("ascii", errors="ignore").decode().splitlines()
    return "".join(f"{line.strip()}\n" for line in lines)
