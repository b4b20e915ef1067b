"""Files that are kept out of a folder's text, since the cache and recordings would hold a copy of them."""

import re

NAMES = re.compile(
    r"\.env(rc)?|\.env\.(?!(example|sample|template|dist)$).*|.*\.env"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_sk)?|.*\.(pem|key|ppk|p12|pfx|jks|keystore|tfstate)"
    r"|[._]netrc|\.(npmrc|pypirc|pgpass|htpasswd|git-credentials|ssh|gnupg|aws|kube)"
    r"|credentials\.json|secrets\.(json|toml|ya?ml)",
    re.IGNORECASE,
)
# With the start of its body, so that code and manuals which only mention the header are still read.
PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----(?:\s|\\n)+(?:[A-Za-z0-9+/]{40}|Proc-Type:|Version:|Comment:)"
)


def has_secret_name(name: str) -> bool:
    return NAMES.fullmatch(name) is not None


def holds_private_key(text: str) -> bool:
    return PRIVATE_KEY.search(text) is not None
