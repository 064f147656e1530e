"""Putting the files in place, and taking them away again."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from governor.api import api, link
from governor.cli import completion
from governor.cli.setup import at_login, manual, shims, trust, units
from governor.config import paths
from governor.core import text
from governor.core.errors import Problem
from governor.core.programs import COMPILER, OWN
from governor.jobs import recovery
from governor.jobs.spool import replace
from governor.linux import proc
from governor.linux.polling import until
from governor.report import history, usage_file
from governor.shim import locate

SERVICE = "governor.service"
BATCH_SERVICE = "governor-batch.service"
DEBIAN_ZSH_PROFILE = Path("/etc/zsh/zprofile")  # unlike Fedora's, it does not read /etc/profile
COMPLETIONS = {
    "bash": "bash-completion/completions/governor",
    "zsh": "zsh/site-functions/_governor",
    "fish": "fish/vendor_completions.d/governor.fish",
}


class Manifest(msgspec.Struct):
    """What was made, so that a later release can remove it all."""

    files: list[str] = []
    directories: list[str] = msgspec.field(default_factory=list, name="folders")
    config: str = ""  # as it was written
    profiles: list[str] = []  # others' files, each with a line of ours in it
    profile: str | None = None  # earlier releases had only one

    def all_profiles(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [self.profile, *self.profiles])))


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


class Installer:
    """Installs and removes files. Paths are the installed system's; `at` adds the root."""

    def __init__(self, root: Path | None, for_user: bool, dry_run: bool) -> None:
        self.root = Path(os.path.abspath(root or "/"))
        self.for_user = for_user
        self.dry_run = dry_run
        self.is_live = self.root == Path("/")
        if not (for_user or dry_run or root or os.geteuid() == 0):
            raise Problem("only root can change the whole machine; use sudo, or --user")
        self.shims = paths.user_shims() if for_user else paths.SYSTEM_SHIMS
        self.config = paths.user_config() if for_user else paths.SYSTEM_CONFIG
        self.units = (
            paths.config_home() / "systemd/user" if for_user else Path("/etc/systemd/system")
        )
        self.share = paths.data_home() if for_user else Path("/usr/local/share")
        self.spool = Path(os.fsdecode(locate.user_spool() if for_user else locate.SYSTEM_SPOOL))
        self.manifest_path = paths.manifest(self.shims)
        self.bin = paths.login_directory(self.shims)
        self.manifest = Manifest()
        with suppress(FileNotFoundError):
            self.manifest = msgspec.json.decode(
                self.at(self.manifest_path).read_bytes(), type=Manifest
            )

    def at(self, path: Path | str) -> Path:
        return self.root / Path(path).relative_to("/")

    def _will(self, verb: str, what: object) -> bool:
        print(text.printable(f"would {verb} {what}" if self.dry_run else f"{verb} {what}"))
        return not self.dry_run

    def _systemctl(self, *arguments: str, check: bool = True) -> None:
        command = (
            ["systemctl", "--user", *arguments] if self.for_user else ["systemctl", *arguments]
        )
        if self._has_systemd() and self._will("run", " ".join(command)):
            # After `su`, the variable is missing or names another user's directory.
            environment = os.environ | {"XDG_RUNTIME_DIR": str(self.spool.parent)}
            result = subprocess.run(command, capture_output=True, text=True, env=environment)
            if check and result.returncode:
                raise Problem(f"{' '.join(result.stderr.split())}; the files are in place")

    def _has_systemd(self) -> bool:
        is_running = (
            at_login.has_systemd() if self.for_user else os.path.exists("/run/systemd/system")
        )
        return self.is_live and is_running

    # Installing

    def _make_directory(self, directory: Path) -> None:
        missing = [path for path in (directory, *directory.parents) if not self.at(path).exists()]
        self.at(directory).mkdir(parents=True, exist_ok=True)
        self.manifest.directories += [str(path) for path in missing if path.name]

    def _put(self, path: Path, content: str | Path) -> None:
        """Write a file or, given a path, a symbolic link."""
        if not self._will("link" if isinstance(content, Path) else "write", self.at(path)):
            return
        self._make_directory(path.parent)
        if str(path) not in self.manifest.files and path != self.config:
            self.manifest.files.append(str(path))
        # Noted first, so that even an install that fails half-way can be removed.
        replace(self.at(self.manifest_path), msgspec.json.encode(self.manifest), 0o644)
        if isinstance(content, Path):
            self.at(path).unlink(missing_ok=True)
            self.at(path).symlink_to(content)
        else:
            replace(self.at(path), os.fsencode(content), 0o644)

    def _renew_shims(self) -> None:
        """Give the shims that there are this release's code.

        The first release made shims for all compilers. CMake caches point at those, so they stay,
        but they get no link and so leave PATH.
        """
        programs = []
        for shim in shims.in_directory(self.at(self.shims)):
            with suppress(Problem):  # its program has gone
                programs.append(shims.find(shim.name))
        if not self.for_user:  # such as a rustc in root's home, which other users do not have
            programs = [real for real in programs if trust.is_public(real)]
        if not self.dry_run:
            self._make_directory(self.shims)
            self._make_directory(self.bin)
        names = [real.name for real in programs]
        if names and self._will("renew the shims for", " ".join(names)):
            shims.wrap(programs, self.at(self.shims), pinned=False, seen_as=self.shims)
            shims.link((name for name in names if not COMPILER.fullmatch(name)), self.at(self.bin))

    def _put_on_path(self) -> None:
        python = sys.executable if self.for_user else None
        line = units.profile_line(self.bin, python)
        if self.for_user:
            # bash reads only the first of these that exists.
            names = [Path.home() / name for name in (".bash_profile", ".bash_login", ".profile")]
            profiles = [next((path for path in names if self.at(path).exists()), names[-1])]
            zsh = Path(os.environ.get("ZDOTDIR") or Path.home()).absolute()
            if any(self.at(zsh / name).exists() for name in (".zshrc", ".zprofile")):
                profiles.append(zsh / ".zprofile")
        else:
            # Late in the alphabet, so as to end up ahead of what other files put on PATH.
            self._put(Path("/etc/profile.d/zz-governor.sh"), line)
            profiles = [DEBIAN_ZSH_PROFILE] if self.at(DEBIAN_ZSH_PROFILE).exists() else []
        for old in self.manifest.all_profiles():
            if os.fsencode(line) not in _content(self.at(old)):
                self._take_off_path(self.at(old))  # an earlier release's line
        for profile in profiles:
            self._add_line(profile, line)
        fish = (paths.config_home() if self.for_user else Path("/etc")) / "fish"
        if self.at(fish).is_dir():
            self._put(fish / "conf.d/zz-governor.fish", units.fish_profile(self.bin, python))

    def _add_line(self, profile: Path, line: str) -> None:
        old = _content(self.at(profile))
        if os.fsencode(line) in old or not self._will("add a line to", self.at(profile)):
            return
        self.manifest.profiles = sorted({*self.manifest.profiles, str(profile)})
        self._make_directory(profile.parent)
        try:
            with self.at(profile).open("ab") as file:
                if old and not old.endswith(b"\n"):
                    file.write(b"\n")
                file.write(os.fsencode(line))
        except OSError as error:  # as where a tool such as home-manager owns it
            print(text.printable(f"left {profile} as it is: {error.strerror}"))

    def _start_without_systemd(self) -> None:
        """Start the user's daemon, or restart it. Each login then sees that it runs."""
        if not self._will("start", "the daemon"):
            return
        spool = self.spool.resolve()
        status = partial(api.ask, api.Request("status"), [spool])
        with suppress(Problem):
            if not (found := status()).get("for_shells") and (old := proc.find(found["pid"])):
                proc.send(old.pid, old.start, signal.SIGTERM)  # it leaves its jobs to the next
                until(lambda: not proc.find(old.pid, old.start), at_login.START_S)
        new = link.start_daemon(spool, [])
        with suppress(Problem):
            until(
                lambda: new.poll() is not None or status()["pid"] == new.pid,
                at_login.START_S,
                Problem,
            )
            if status()["pid"] == new.pid:
                return
        raise Problem("the daemon did not start; run `governor daemon` to see why")

    def _start(self) -> None:
        self._systemctl("daemon-reload")
        self._systemctl("restart", SERVICE)
        if not self.for_user:
            done = "every terminal is governed now, which `governor doctor` checks"
            if not self._has_systemd():
                done = "systemd is not running, so start `governor daemon` yourself"
        else:
            done = "all your terminals are governed now; `governor uninstall --user` undoes that"
            if not self._has_systemd():
                self._start_without_systemd()
            elif not self.dry_run:
                at_login.leave_anchor(self.spool)
        if not self.dry_run:
            print(done)

    def install(self, commands_page: str) -> None:
        if not self.for_user:
            trust.check()
        unit = units.unit(sys.executable, self.for_user)
        os.umask(0o022)
        if not self.dry_run:
            self._make_directory(self.manifest_path.parent)
        self._renew_shims()
        self._put_on_path()
        if not self.at(self.config).exists() or self._config_is_untouched():
            self.manifest.config = manual.commented_config()
            self._put(self.config, self.manifest.config)
        for name in OWN:  # pipx may have put them on root's PATH alone
            self._put(self.bin / name, Path(sysconfig.get_path("scripts"), name))
        self._put(self.share / "man/man1/governor.1", commands_page)
        self._put(self.share / "man/man5/governor.toml.5", manual.config_page())
        for shell, path in COMPLETIONS.items():
            self._put(self.share / path, completion.script(shell) + "\n")
        self._put(self.units / SERVICE, unit)
        self._put(
            self.units / f"{units.target(self.for_user)}.wants" / SERVICE, self.units / SERVICE
        )
        user_units = self.units if self.for_user else Path("/etc/systemd/user")
        self._put(user_units / BATCH_SERVICE, units.batch_unit(sys.executable, self.for_user))
        self._put(user_units / "default.target.wants" / BATCH_SERVICE, user_units / BATCH_SERVICE)
        if self.is_live:
            self._start()

    def _config_is_untouched(self) -> bool:
        config = self.at(self.config)
        return (
            bool(self.manifest.config)
            and config.is_file()
            and config.read_bytes() == self.manifest.config.encode()
        )

    # Uninstalling

    def _remove(self, path: Path | str) -> None:
        here = self.at(path)
        if os.path.lexists(here) and self._will("remove", here):
            if here.is_dir() and not here.is_symlink():
                shutil.rmtree(here)
            else:
                here.unlink()

    def _let_jobs_go(self) -> None:
        spool = self.spool
        if self._will("thaw every job of", spool):
            with suppress(Problem):
                api.Client([spool]).ask(api.Request("stop"))
        self._systemctl("stop", SERVICE, "governor-guardian-*.scope", check=False)
        if not self.dry_run:
            recovery.thaw_without_daemon(spool)
        self._remove(spool)
        state = paths.state_for(spool)
        self._remove(state / "estimates")
        self._remove(state / "gpu-peaks")
        self._remove(history.copy_of(spool))
        self._remove(usage_file.path_for(spool))
        if not (state / "batch").exists():  # it says which queue is this machine's
            self._remove(state / "machines")
        if state.is_dir() and not any(state.iterdir()):
            self._remove(state)

    def _take_off_path(self, profile: Path) -> None:
        if units.PROFILE_MARK.encode() in _content(profile) and self._will(
            "take our line out of", profile
        ):
            lines = profile.read_bytes().splitlines(keepends=True)
            kept = b"".join(line for line in lines if units.PROFILE_MARK.encode() not in line)
            if kept or profile.is_symlink():
                profile.write_bytes(kept)
            else:
                profile.unlink()

    def uninstall(self, purge: bool) -> None:
        if not self.at(self.manifest_path).exists():
            other = "without" if self.for_user else "with"
            raise Problem(
                f"nothing is installed at {self.at(self.shims.parent)}; try {other} --user"
            )
        if self.is_live:
            self._let_jobs_go()
        for path in self.manifest.files:
            self._remove(path)
        for profile in self.manifest.all_profiles():
            self._take_off_path(self.at(profile))
        if purge or self._config_is_untouched():
            self._remove(self.config)
        if purge:
            self._remove(self.config.with_suffix(".d"))
        wrapped = shims.in_directory(self.at(self.shims))
        for shim in wrapped:
            self._remove(self.bin / shim.name)
            self._remove(self.shims / shim.name)
        self._remove(self.shims / shims.SUPPORT)
        self._remove(self.manifest_path)
        if not self.dry_run:
            for directory in sorted(self.manifest.directories, reverse=True):
                with suppress(OSError):  # something else has been put there since
                    self.at(directory).rmdir()
        self._systemctl("daemon-reload")
        self._systemctl("reset-failed", SERVICE, check=False)
        if not self.dry_run:
            if self.at(self.config.parent).exists():
                print(f"kept your settings in {self.at(self.config.parent)}")
            if any(COMPILER.fullmatch(shim.name) for shim in wrapped):
                print("a CMake directory that used a compiler's shim now needs `cmake --fresh`")
