"""Where the config, the shims and the state live."""

import os
from pathlib import Path

from governor.shim import locate

SYSTEM_CONFIG = Path("/etc/governor/config.toml")
SYSTEM_STATE = Path("/var/lib/governor")
SYSTEM_SHIMS = Path("/usr/local/lib/governor/shims")


def _xdg(variable: str, default: str) -> Path:
    chosen = os.environ.get(variable, "")
    return Path(chosen) if os.path.isabs(chosen) else Path(os.path.expanduser("~"), default)


def config_home() -> Path:
    return _xdg("XDG_CONFIG_HOME", ".config")


def data_home() -> Path:
    return _xdg("XDG_DATA_HOME", ".local/share")


def user_config() -> Path:
    return config_home() / "governor/config.toml"


def user_shims() -> Path:
    return data_home() / "governor/shims"


def shell_shims() -> Path:
    return data_home() / "governor/shell"


def default_config() -> Path:
    return SYSTEM_CONFIG if os.geteuid() == 0 else user_config()


def default_shims() -> Path:
    return SYSTEM_SHIMS if os.geteuid() == 0 and SYSTEM_SHIMS.is_dir() else user_shims()


def user_state() -> Path:
    return _xdg("XDG_STATE_HOME", ".local/state") / "governor"


def state_for(spool: Path) -> Path:
    """Return where the daemon of a spool keeps what must survive a reboot."""
    return SYSTEM_STATE if spool == Path(os.fsdecode(locate.SYSTEM_SPOOL)) else user_state()


def login_directory(shims: Path) -> Path:
    """Return the directory that `governor install` puts on PATH. It has links to some shims."""
    return shims.with_name("bin")


def manifest(shims: Path) -> Path:
    return shims.parent / "installed.json"


def governs_logins(spool: Path) -> bool:
    """Whether `governor install` has set up the daemon of this spool."""
    is_system = bytes(spool) == locate.SYSTEM_SPOOL
    is_default = is_system or spool == Path(os.fsdecode(locate.user_spool())).resolve()
    return is_default and manifest(SYSTEM_SHIMS if is_system else user_shims()).exists()
