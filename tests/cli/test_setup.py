"""Always under --root: the real thing is tried in the VM."""

import json
import os
import re
import shutil

import pytest

from governor.cli.setup.manual import commented_config
from governor.config import loading, schema
from governor.core.settings import Settings
from tests.conftest import need_programs


@pytest.fixture
def root(plain):
    root = plain.directory / "root"
    (root / "etc").mkdir(parents=True)
    return root


def contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_install_sets_up_a_machine_and_uninstall_leaves_no_trace(plain, root, users):
    need_programs("systemd-analyze", "man", "cc")
    before = contents(root)
    assert "would write" in plain.governor("install", "--root", root, "--dry-run").stdout
    assert contents(root) == before
    plain.governor("install", "--root", root, umask=0o077)
    installed = contents(root)
    assert all(path.stat().st_mode & 0o026 == 0o004 for path in installed if path.exists())

    unit = root / "etc/systemd/system/governor.service"
    assert plain.run("systemd-analyze", "verify", unit).stderr == ""
    resume = root / "etc/systemd/user/governor-batch.service"
    assert plain.run("systemd-analyze", "verify", resume).stderr == ""
    assert (resume.parent / "default.target.wants" / resume.name).is_symlink()
    assert (root / "etc/systemd/system/multi-user.target.wants/governor.service").is_symlink()
    login = plain.run(
        "sh",
        "-c",
        '. "$0"; . "$0"; echo $GOVERNOR_SHELL $PATH',
        root / "etc/profile.d/zz-governor.sh",
    )
    assert login.stdout == f"login /usr/local/lib/governor/bin:{plain.env['PATH']}\n"
    assert sorted(os.listdir(root / "usr/local/lib/governor/bin")) == ["governor", "governor-run"]
    for page, phrase in (
        ("man1/governor.1", "governor ctl thaw"),
        ("man5/governor.toml.5", "at_once"),
    ):
        shown = plain.run("man", "--warnings", "-l", root / "usr/local/share/man" / page)
        assert phrase in shown.stdout and shown.stderr == ""
    complete = '. "$0"; COMP_WORDS=(governor ctl th) COMP_CWORD=2; _governor_completion governor'
    script = root / "usr/local/share/bash-completion/completions/governor"
    assert plain.run("bash", "-c", f"{complete}; echo $COMPREPLY", script).stdout == "thaw\n"

    plain.governor("install", "--root", root)
    plain.governor("uninstall", "--root", root, "--dry-run")
    assert contents(root).keys() == installed.keys()
    plain.governor("uninstall", "--root", root)
    assert contents(root) == before
    assert "nothing is installed" in plain.refusal("uninstall", "--root", root)


def test_an_upgrade_keeps_the_compilers_shims_but_takes_them_off_path(plain, root, users):
    need_programs("cc")
    shims, on_path = root / "usr/local/lib/governor/shims", root / "usr/local/lib/governor/bin"
    plain.governor("wrap", "cc", "gzip", "--dir", shims)
    plain.governor("install", "--root", root)
    assert (on_path / "gzip").samefile(shims / "gzip") and not (on_path / "cc").exists()
    assert str(root) not in (shims / "cc").read_text()
    plain.governor("uninstall", "--root", root)
    assert not on_path.exists() and not (shims / "cc").exists()


def test_an_earlier_releases_line_in_a_profile_is_replaced(plain, root):
    home = root / plain.env["HOME"][1:]
    profile = plain.script(home / ".profile", "PATH=/old:$PATH # added by `governor install`")
    plain.script(home / ".local/share/governor/installed.json", "").write_text(
        json.dumps({"profile": f"{plain.env['HOME']}/.profile"})
    )
    plain.governor("install", "--user", "--root", root)
    assert "/old" not in profile.read_text() and profile.read_text().count("governor install") == 1


@pytest.mark.parametrize(
    ("shell", "read"),
    [("zsh", "etc/zsh/zprofile"), ("fish", "etc/fish/conf.d/zz-governor.fish")],
)
def test_everybodys_zsh_and_fish_logins_are_covered(plain, root, users, shell, read):
    need_programs(shell)
    plain.script(root / "etc/zsh/zprofile", "# Debian's")
    (root / "etc/fish").mkdir()
    before = contents(root)
    plain.governor("install", "--root", root)
    login = plain.run(shell, "-lc", f'source {root / read}; echo "$GOVERNOR_SHELL $PATH"')
    assert login.stdout.startswith("login /usr/local/lib/governor/bin:") and not login.stderr
    plain.governor("uninstall", "--root", root)
    assert contents(root) == before


@pytest.mark.parametrize("purge", [False, True])
def test_an_edited_config_is_kept_unless_purged(plain, root, users, purge):
    plain.governor("install", "--root", root)
    path = root / "etc/governor/config.toml"
    path.write_text("limit = 3")
    plain.governor("install", "--root", root)
    assert path.read_text() == "limit = 3"
    plain.governor("uninstall", "--root", root, *["--purge"] * purge)
    assert path.exists() == path.parent.exists() != purge


def test_a_users_services_find_the_state_directory_that_their_shell_has_chosen(plain, root):
    plain.governor("install", "--user", "--root", root, env={"XDG_STATE_HOME": "/data/my state"})
    for name in ("governor", "governor-batch"):
        unit = root / plain.env["HOME"][1:] / f".config/systemd/user/{name}.service"
        service = unit.read_text().partition("[Service]")[2].partition("[Install]")[0]
        assert 'Environment="XDG_STATE_HOME=/data/my state"' in service.splitlines()


def test_a_users_install_gives_back_their_profile_as_it_was(plain, root):
    profile = root / plain.env["HOME"][1:] / ".bash_profile"
    profile.parent.mkdir(parents=True)
    profile.write_text("export EDITOR=vi\n")
    before = contents(root)
    for _ in range(2):
        plain.governor("install", "--user", "--root", root)
    assert profile.read_text().count("governor install") == 1
    assert (
        "WantedBy=default.target"
        in (profile.parent / ".config/systemd/user/governor.service").read_text()
    )
    plain.governor("uninstall", "--user", "--root", root)
    assert contents(root) == before


@pytest.mark.parametrize(
    ("flaw", "cause"), [(0o700, "cannot read"), (0o777, "can write"), ("owner", "can write")]
)
def test_a_package_that_others_cannot_read_or_can_write_is_refused(plain, root, users, flaw, cause):
    copy = plain.directory / "copy"
    shutil.copytree(next(plain.prefix.glob("lib/*/site-packages/governor")), copy / "governor")
    if flaw == "owner":
        os.chown(copy / "governor/daemon.py", users[0], -1)
    else:
        copy.chmod(flaw)
    result = plain.run("python", "-m", "governor", "install", "--root", root, cwd=copy, status=1)
    assert f"other users {cause}" in result.stderr
    assert list(root.rglob("*")) == [root / "etc"]


def test_the_commented_config_changes_nothing_and_is_right_when_uncommented(tmp_path):

    path = tmp_path / "config.toml"
    path.write_text(commented_config())
    assert loading.load(path, True, {}) == Settings()
    path.write_text(re.sub(r"(?m)^#(?! )", "", commented_config()))
    assert loading.load(path, True, {}).rules[0].terms["at_once"] == 2
    for table in schema.TABLES.values():
        assert all(re.search(rf"(?m)^#\[*{key}\b", commented_config()) for key in table)
