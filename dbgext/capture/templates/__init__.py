"""A call that repeats an earlier one is written by filling new numbers into that one's lines.

A template decides nothing: its lines are those that the recorder made. `lines.py` makes and fills them.
`calls.py` recognises single calls, and `steps.py` a whole step that is known to be the same.
"""
