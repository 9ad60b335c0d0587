"""Running a shell command in this process, in the test's own folder."""

import codecs
import json

import pytest

from dbgext.cli.main import main


class Shell:
    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *words):
        """The exit status, and all that it printed."""
        status = main(list(map(str, words)))
        text = "".join(self._capsys.readouterr())
        assert "internal error" not in text, text
        return status, text

    def json(self, *words):
        return json.loads(self(*words, "--json")[1])


def save_as_windows_would(path):
    """With a BOM, CRLF and blank lines."""
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n\r\n"))


@pytest.fixture(name="shell")
def shell_fixture(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Shell(capsys)
