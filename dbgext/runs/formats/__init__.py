"""One reader for each plain format.

Every module here is found by itself, and has:

    DESCRIPTION: str                  what to call it in "give a run folder, ..."
    recognises(path: Path) -> bool    cheap, and never raises for a readable path
    read(path: Path, hints: Hints) -> Run
    IS_FALLBACK = True                optional: ask it only when nothing more specific fits
"""
