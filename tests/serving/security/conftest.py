from types import SimpleNamespace

import pytest
import trustme


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """Paths to a private CA and to what it issued for 127.0.0.1, and to a CA that issued nothing."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    blobs = {
        "ca": authority.cert_pem,
        "certificate": issued.cert_chain_pems[0],
        "key": issued.private_key_pem,
        "both": issued.private_key_and_cert_chain_pem,
        "other_ca": trustme.CA().cert_pem,
        "other_key": authority.private_key_pem,
    }
    for name, blob in blobs.items():
        blob.write_to_path(folder / f"{name}.pem")
    return SimpleNamespace(**{name: str(folder / f"{name}.pem") for name in blobs})
