"""The one secret that a head, its workers and its clients all hold."""

import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def make_credential() -> bytes:
    """A key, and a certificate valid whatever a node's clock says, unlike Security.temporary's."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "hpcdispatch")])
    always = datetime.datetime(2000, 1, 1), datetime.datetime(2200, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
    certificate = builder.not_valid_before(always[0]).not_valid_after(always[1])
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private + certificate.sign(key, hashes.SHA256()).public_bytes(pem)
