"""The key by which the machines of a fleet know each other.

It is one PEM file, with a private key and a certificate that it has signed itself. Each end of a
TLS connection presents that certificate and accepts no other.
"""

import os
import shlex
import ssl
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.logs import log

VARIABLE = "TRTFORGE_FLEET_KEY"
ROLES = ("scheduler", "worker", "client")
# A machine's clock may be wrong. The second date is how X.509 says "never".
VALID_FROM = datetime(1970, 1, 1, tzinfo=UTC)
VALID_UNTIL = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


def key_file() -> Path:
    """Return the path of this user's key. Unlike the cache, it is not safe to delete."""
    if named := os.environ.get(VARIABLE):
        return Path(named).expanduser().absolute()
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "trtforge/fleet.pem"


def security(*roles: str) -> Any:
    """Return Dask's TLS settings for these roles, with the user's certificates or else our key."""
    from distributed import Security

    if has_own_certificates():
        found = Security(require_encryption=True)
        for role in roles:
            _check_own_certificate(found, role)
        return found
    file = _checked_key()
    own = {f"tls_{role}_{part}": str(file) for role in ROLES for part in ("cert", "key")}
    return Security(require_encryption=True, tls_ca_file=str(file), **own)


def has_own_certificates() -> bool:
    """Return whether the user has set up Dask's TLS, which then takes the key's place."""
    import dask.config

    return bool(dask.config.get("distributed.comm.tls.ca-file", None))


def how_to_match() -> str:
    """Return the advice for when two ends do not accept each other."""
    if has_own_certificates():
        return "Both ends need the same certificates in Dask's `distributed.comm.tls` settings."
    file = shlex.quote(str(key_file()))
    return (
        f"Both ends need the same key, which is {file} here: copy it from the project's machine. "
        "A scheduler that you start yourself needs "
        f"`--protocol tls --tls-ca-file {file} --tls-cert {file}`."
    )


def make_key_if_missing() -> None:
    """Make the key. Only the project's machine does, since a second key would match nothing."""
    file = key_file()
    if has_own_certificates() or file.exists():
        return
    with explained(f"cannot write the fleet's key to {file}.", f"Name another file in {VARIABLE}."):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent) as partial:  # Only its owner can read it.
            partial.write(_new_key())
            partial.flush()
            with suppress(FileExistsError):  # Another run has just made one, which stays.
                file.hardlink_to(partial.name)
    log.info(f"Made the fleet's key, {file}. Copy it to the same place on each other machine.")


def _new_key() -> bytes:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "trtforge fleet")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=VALID_FROM.replace(tzinfo=None),
        not_valid_after=VALID_UNTIL.replace(tzinfo=None),
    ).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    return private + certificate.public_bytes(pem)


def _checked_key() -> Path:
    file = key_file()
    if not file.is_file():
        raise TrtforgeError(
            f"this machine has no key to the fleet: {file} does not exist.",
            "Copy it from the project's machine, where `trtforge run --scheduler` makes it.",
        )
    if file.stat().st_mode & 0o077:
        raise TrtforgeError(
            f"other users can use {file}, and with it run code on every machine of the fleet.",
            f"Run: chmod 600 {shlex.quote(str(file))}",
        )
    way_out = "Copy it again, or delete it on the project's machine to get a new one."
    with explained(f"{file} is not a fleet's key.", way_out):
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(file)
    return file


def _check_own_certificate(settings: Any, role: str) -> None:
    from cryptography import x509

    way_out = "Correct that, or remove Dask's TLS settings so that trtforge uses its own key."
    if not (given := settings.get_tls_config_for_role(role)["cert"]):
        raise TrtforgeError(f"Dask's TLS settings name no certificate for the {role}.", way_out)
    with explained(
        f"cannot use the certificate that Dask's TLS settings give the {role}.", way_out
    ):
        settings.get_connection_args(role)
        pem = given.encode() if "\n" in given else Path(given).read_bytes()
        expiry = x509.load_pem_x509_certificates(pem)[0].not_valid_after_utc
    if expiry < datetime.now(UTC):
        raise TrtforgeError(
            f"the {role}'s certificate in Dask's TLS settings expired on {expiry:%Y-%m-%d}.",
            way_out,
        )
