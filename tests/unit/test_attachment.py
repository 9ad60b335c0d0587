"""When a recording under --pid gives up on its default limit."""

from types import SimpleNamespace

from dbgext.cli.attachment import Patience, choose_limit


def test_it_gives_up_on_a_step_that_never_comes():
    flags = SimpleNamespace(at=["kernel"], step_at="forward", step=None, max_ops=None, script=None)
    feed = SimpleNamespace(calls=10_000, open_calls=0, steps_begun=0)
    choose_limit(flags)
    patience = Patience(flags, feed)
    assert patience.lost() is None
    feed.calls += 1
    assert patience.lost() == "10,000 calls came without a step at forward"
    feed.steps_begun += 1
    assert patience.lost() is None
