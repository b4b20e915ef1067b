"""Files that are known by their names to hold secrets, which the cache and recordings would copy."""

import re

SECRETS = "may hold secrets"
_DATA = r"(json|toml|ya?ml|ini|cfg|conf|csv|properties|env)"
_NAMES = (
    # The environment, and a deployment's variables and state.
    r"\.env(rc)?[._~-].*|.*\.env(rc)?(\.(local|dev|prod|stag|test)\w*)?|\.flaskenv|\.dev\.vars(\..*)?",
    r".*\.(tfvars(\.json)?|tfstate(\..*)?|tfplan|pkrvars\.hcl|publishsettings)|\.?terraform\.?rc|.*\.tfrc\.json",
    # Keys, and stores of keys and passwords.
    r"id_(rsa|dsa|ecdsa|ed25519)(_[\w-]+|-[\w-]+)?|ssh_host_\w+_key|secring\.gpg|wallet\.dat|key[34]\.db|logins\.json",
    r".*\.(pem|key|ppk|p8|p12|pfx|pkcs(8|12)|jks|keystore|keytab|kdbx?|keychain(-db)?|ovpn|kubeconfig|secrets?)",
    r".*\.(pem|key|ppk|env|tfvars)\.txt|id_(rsa|dsa|ecdsa|ed25519)\.txt",  # as a browser or Notepad saves them
    # The logins of tools.
    r"[._](netrc|authinfo)|\.(npmrc|yarnrc(\.yml)?|pypirc|pgpass|htpasswd|htdigest|git-credentials|gitcookies)",
    r"\.(dockercfg|s3cfg|boto|passwd-s3fs|my(login)?\.cnf|pg_service\.conf|databrickscfg|msmtprc|fetchmailrc)",
    r"\.(smbcredentials|erlang\.cookie|xauthority|sentryclirc|claude\.json)|pgpass\.conf|rclone\.conf|kubeconfig",
    r"kaggle\.json|wp-config\.php|local\.settings\.json|cookies\.(txt|sqlite)|application_default_credentials\.json",
    r"\.([\w-]+[_-])?(token|password|passwd|pass|api[_-]?key)(\.txt)?|\.vault[_-]?pass.*",
    # Words that say so. `tokens.json` is as often a design's, and `chamber_of_secrets.txt` a book.
    rf"\.?(credentials|secrets?|passwords?|api[_-]?keys?)(\.(local|dev|prod|stag)\w*)?\.({_DATA}|txt|xml)",
    rf"[\w.-]+[_.-](credentials|secrets?|api[_-]?keys?)\.{_DATA}|token\.(json|txt)",
    r"(client_secret|service[_-]?account|.*-firebase-adminsdk-).*\.json|\.(credentials|secrets?)",
    # What was typed into a shell.
    r"\.[\w.-]*[_-]history|\.(r?history|zhistory|histfile|viminfo|lesshst)|fish_history|ConsoleHost_history\.txt",
    # Folders.
    r"\.(ssh|gnupg|aws|azure|kube|oci|password-store|terraform\.d)",
)
_NAME = re.compile("|".join(_NAMES), re.IGNORECASE)
_SOURCE = r"(py[ix]?|[cm]?[jt]sx?|go|rs|java|kt|scala|c|cc|cpp|h|hpp|cs|rb|php|swift|exs?|tf|mdx?|rst|adoc|html)"
_PATHS = (
    r"\.docker/config\.json|gh/hosts\.yml|glab-cli/config\.yml|\.config/hub|(containers|\.?composer|\.codex)/auth\.json",
    r"\.m2/settings(-security)?\.xml|\.gradle/gradle\.properties|huggingface/(token|stored_tokens)",
    r"\.config/(gcloud|doctl|op|sops|github-copilot)/.*|\.local/share/keyrings/.*|credentials|\w+_secret",
    r"(?!reset|forgot|change)[\w-]+[_-](passwords?|passwd|api[_-]?key|(access|auth|api)[_-]token)(\.txt)?",
    # A program's own `secrets` package is code.
    rf"(secrets?|credentials)/(?!.*\.{_SOURCE}$).*",
)
_PATH = re.compile(f"(?:^|/)(?:{'|'.join(_PATHS)})$", re.IGNORECASE)
_TEMPLATE = re.compile(r"[._-](example|sample|template|dist)(\.\w+)?$", re.IGNORECASE)
_BACKUP = re.compile(
    r"(~|#|\.~\d+~|[._-](bak|bk|bkp|backup|old|orig|save|saved|prev|copy|tmp)\d*|\.sw[a-p]|[._-]\d[\d._T-]*)$"
    r"|( - copy| copy( \d+)?| ?\(\d+\)| \(copy\)|[._-](bak|backup|old|orig|copy))(?=(\.\w+)?$)|^#|^copy of ",
    re.IGNORECASE,
)


def is_secret_name(name: str) -> bool:
    """Of a file or a folder."""
    return any(_NAME.fullmatch(each) for each in _originals(name))


def is_secret_path(path: str) -> bool:
    """Of a file whose name alone says nothing, such as `.docker/config.json`."""
    folder, _, name = path.rpartition("/")
    return any(_PATH.search(f"{folder}/{each}") for each in _originals(name))


def _originals(name: str) -> list[str]:
    """The name, and those of which it may be a backup. None for a template, which has no real values."""
    names = [name]
    while (shorter := _BACKUP.sub("", names[-1], count=1)) != names[-1]:
        names.append(shorter)
    return [] if _TEMPLATE.search(names[-1]) else names
