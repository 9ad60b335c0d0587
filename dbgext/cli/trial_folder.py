"""The folder of a search, and the journal from which an interrupted one resumes."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from dbgext.analyses.bisect.culprits import BAD, GOOD, SKIP
from dbgext.cli.trials import say
from dbgext.report.bisect import Outcome
from dbgext.runs.checked_json import parse_object, split_fields
from dbgext.support.errors import DbgextError
from dbgext.support.files import write_error, write_text
from dbgext.support.reading import read_settings
from dbgext.support.wording import counted

_JOURNAL = "trials.json"


def new_folder(chosen: str | None, command: str) -> Path:
    """The chosen folder, which must hold nothing, or else the first unused dbgext-COMMAND-N."""
    numbered = (Path(f"dbgext-{command}-{number}") for number in itertools.count(1))
    for folder in [Path(chosen).expanduser()] if chosen else numbered:
        try:
            folder.mkdir(parents=True)
            return folder
        except FileExistsError:
            if chosen and folder.is_dir() and not os.listdir(folder):
                return folder
        except OSError as error:
            raise write_error(folder, error) from None
    raise DbgextError(f"{chosen} is already in use", "choose another folder")


def _saved_outcome(folder: Path, trial: object) -> Outcome:
    outcome = Outcome(**split_fields(Outcome, trial)[0])
    homes = {
        os.path.dirname(os.path.realpath(path)) for path in (outcome.log, outcome.run) if path is not None
    }
    if outcome.verdict not in (GOOD, BAD, SKIP) or homes != {os.path.realpath(folder)}:
        raise ValueError("not a trial of this folder")
    return outcome


def _unfinished_trials(folder: Path, search: str) -> list[Outcome] | None:
    with contextlib.suppress(DbgextError, ValueError):
        saved = parse_object(read_settings(folder / _JOURNAL))
        if saved.get("search") == search and saved.get("finished") is False:
            trials = saved.get("trials")
            return [_saved_outcome(folder, trial) for trial in trials] if isinstance(trials, list) else None
    return None


class Journal:
    """A search asks for the same trials while it gets the same answers, so resuming is replaying."""

    def __init__(self, folder: Path, search: str) -> None:
        self.folder = folder
        self.outcomes: list[Outcome] = []
        self._search = search
        self._earlier = _unfinished_trials(folder, search) or []
        if self._earlier:
            say(f"resuming in {folder} after {counted(len(self._earlier), 'trial')}")
        else:
            self.save(is_finished=False)

    def save(self, is_finished: bool) -> None:
        trials = [asdict(outcome) for outcome in self.outcomes]
        document = {"search": self._search, "finished": is_finished, "trials": trials}
        write_text(self.folder / _JOURNAL, json.dumps(document, indent=1) + "\n")

    def trial(self, enabled: list[str], label: str, attempt: Callable[[], Outcome]) -> Outcome:
        if self._earlier and self._earlier[0].enabled == enabled:
            self.outcomes.append(self._earlier.pop(0))
            return self.outcomes[-1]
        self._earlier = []
        outcome = attempt()
        outcome.enabled = enabled
        self.outcomes.append(outcome)
        self.save(is_finished=False)
        say(f"trial {len(self.outcomes)}, {label}: {outcome.verdict}, {outcome.reason}")
        return outcome


@contextlib.contextmanager
def open_journal(chosen: str | None, identity: object) -> Iterator[Journal]:
    """Only an unfinished search with the same identity is resumed: a finished one may have led to a fix."""
    search = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]  # a command may hold secrets
    earlier = [Path(chosen).expanduser()] if chosen else sorted(Path().glob("dbgext-bisect-*"))
    folder = next((each for each in earlier if _unfinished_trials(each, search) is not None), None)
    folder = folder or new_folder(chosen, "bisect")
    lock = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DbgextError(f"this search is running in {folder}", "wait, or give another -o") from None
        except OSError:
            pass  # some network file systems have no locks
        journal = Journal(folder, search)
        yield journal
        journal.save(is_finished=True)
    except KeyboardInterrupt:
        say(f"the same command resumes the search from {folder}")
        raise
    finally:
        os.close(lock)
