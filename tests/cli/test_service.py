"""`dflash2 service`, against a stand-in for launchctl, and the log that it keeps."""

import os
import plistlib
import re
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from dflash2_mlx.cli import logs
from dflash2_mlx.system import launchd
from tests.server.process import ServerProcess
from tests.server.scripted import plain_client

# As launchd does, it keeps a job for a while after `bootout`, and refuses to load it twice.
LAUNCHCTL = """#!/bin/sh
cd "$(dirname "$0")"
echo "$*" >> calls
case $1 in
print) [ -e loaded ] || exit 113; if [ -e leaving ]; then rm loaded leaving; fi ;;
bootout) [ -e loaded ] && touch leaving || exit 3 ;;
bootstrap)
    if [ -e loaded -o -e refusing ]; then echo "Bootstrap failed: 5" >&2; exit 5; fi
    cp "$3" loaded ;;
esac
"""
DATED = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d (?!\d\d:)"


@pytest.fixture(autouse=True)
def settings(tmp_path, monkeypatch, target_folder):
    path = tmp_path / "config.toml"
    path.write_text(f'model = "{target_folder.name}"\nno-draft = true\nport = 0\n')
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DFLASH2_CONFIG", str(path))
    for name in ("XDG_STATE_HOME", "DFLASH2_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    return path


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Makes this a Mac, and gives the calls that changed something since the last look."""
    (tmp_path / "launchctl").write_text(LAUNCHCTL)
    (tmp_path / "launchctl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr(launchd, "_POLL_SECONDS", 0)

    def calls():
        (path := tmp_path / "calls").touch()
        lines = path.read_text().splitlines()
        path.unlink()
        return [line for line in lines if line.startswith("boot")]

    return calls


def printed(dflash2):
    code, out, err = dflash2("service", "install", "--print")
    assert code == 0, err
    return plistlib.loads(out.encode())


def started(plist):
    """As launchd would: from the root folder, with that environment alone and no terminal."""
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    environment = plist["EnvironmentVariables"]
    return subprocess.Popen(plist["ProgramArguments"], env=environment, cwd="/", **streams)


def test_what_the_plist_names_serves_and_logs(dflash2, settings):
    settings.write_text(settings.read_text() + 'api-key = "se-cret"\nxtc-threshold = 0.2')
    plist = printed(dflash2)
    log = Path(plist["ProgramArguments"][-1])
    assert not (log.exists() or launchd.plist_path().exists() or "se-cret" in str(plist))
    logs.LogFile(log)  # so that it can be watched from the start
    with started(plist) as process:
        try:
            (server := ServerProcess(process, log)).logged("Serving ")
            with plain_client(server.url) as http:
                body, key = {"prompt": "a", "max_tokens": 2}, {"x-api-key": "se-cret"}
                assert http.post("/v1/completions", json=body).status_code == 401
                assert http.post("/v1/completions", json=body, headers=key).is_success
        finally:
            process.terminate()
    assert process.returncode == 0  # or launchd would start it again
    assert "POST /v1/completions 200" in server.log and "warning: --xtc-threshold" in server.log
    assert all(re.match(DATED, line) for line in server.log.splitlines())
    assert stat.S_IMODE(log.stat().st_mode) == 0o600
    settings.write_text("prot = 1")
    assert started(plist).wait() == 1
    assert re.search(DATED + "dflash2: error: .* line 1: There is no key 'prot'", server.log)


def test_the_service_gets_our_variables_but_no_secret(dflash2, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    given = {"HF_HOME": "hub", "MLX_ANY": "1", "EDITOR": "ed", "HF_TOKEN": "se-cret"}
    for name, value in (given | {"https_proxy": "http://me:se-cret@proxy.test"}).items():
        monkeypatch.setenv(name, value)
    plist = printed(dflash2)
    carried = [plist["EnvironmentVariables"].get(name) for name in given]
    assert carried == [str(tmp_path / "hub"), "1", None, None] and "se-cret" not in str(plist)
    monkeypatch.setenv("DFLASH2_API_KEY", "se-cret")
    code, out, err = dflash2("service", "install", "--print")
    assert (code, out, "Write it as api-key" in err) == (1, "", True)


def test_install_restart_and_uninstall(dflash2, calls, settings, tmp_path):
    path, domain = launchd.plist_path(), f"gui/{os.getuid()}"
    load, unload = f"bootstrap {domain} {path}", f"bootout {domain}/{launchd.LABEL}"
    assert "not installed" in dflash2("service", "restart")[2]
    assert (dflash2("service", "install")[0], calls()) == (0, [load])
    assert plistlib.loads((tmp_path / "loaded").read_bytes()) == printed(dflash2)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    for action in ("install", "restart"):
        assert (dflash2("service", action)[0], calls()) == (0, [unload, load])
    settings.write_text("temp = -1")
    for action in ("install", "restart"):  # the running server is left alone
        assert "line 1: temp must be" in dflash2("service", action)[2] and calls() == []
    assert (dflash2("service", "uninstall")[0], calls()) == (0, [unload])
    assert not (path.exists() or (tmp_path / "loaded").exists())
    assert dflash2("service", "uninstall") == (0, "The service is not installed.\n", "")


def test_what_could_not_start_is_not_installed(dflash2, calls, settings, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for text, message in [
            (f"port = {busy.getsockname()[1]}", "is in use"),
            ('model = "./lost"', "does not exist"),
            ('log-file = "config.toml/log"', "The log cannot be written"),
        ]:
            settings.write_text(text)
            assert message in dflash2("service", "install")[2]
    (tmp_path / "CACHEDIR.TAG").touch()
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "archive/environment"))
    assert "runs from a cache" in dflash2("service", "install")[2]
    assert (calls(), launchd.plist_path().exists()) == ([], False)


def test_launchds_refusal_is_passed_on(dflash2, calls, tmp_path):
    (tmp_path / "refusing").touch()
    code, _, err = dflash2("service", "install")
    assert (code, "Bootstrap failed: 5" in err) == (1, True)


@pytest.mark.parametrize("action", ["install", "uninstall", "restart", "logs"])
def test_off_a_mac_it_refuses(dflash2, calls, monkeypatch, action):
    monkeypatch.setattr("platform.system", lambda: "Linux")
    code, _, err = dflash2("service", action)
    assert (code, "needs macOS" in err, calls()) == (1, True, [])


def test_logs_shows_the_end_and_can_follow(dflash2, calls, tmp_path):
    dflash2("service", "install")
    (tmp_path / "tail").write_text(f'#!/bin/sh\necho "$*" > {tmp_path}/told')
    (tmp_path / "tail").chmod(0o755)
    log = launchd.installed_command()[-1]
    for flags, told in [([], f"-n 50 {log}\n"), (["-f", "-n", 3], f"-n 3 -F {log}\n")]:
        assert dflash2("service", "logs", *flags)[0] == 0
        assert (tmp_path / "told").read_text() == told


def test_the_log_is_bounded_and_takes_what_is_written_below_python(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "_FILE_BYTES", 1000)
    path = tmp_path / "logs/server.log"
    with pytest.raises(KeyError), logs.LogFile(path).as_stderr():
        for number in range(500):
            print(f"10%\r{number} %s \udcff", file=sys.stderr)
        os.write(2, b"Metal gave up\n")
        raise KeyError("a fault of ours")
    files = sorted(path.parent.iterdir(), reverse=True)
    text = "".join(each.read_text() for each in files)
    assert len(files) == 4 and len(text) < 4200
    assert {stat.S_IMODE(each.stat().st_mode) for each in files} == {0o600}
    assert all(each in text for each in ("499 %s", "Metal gave up", "a fault of ours"))
