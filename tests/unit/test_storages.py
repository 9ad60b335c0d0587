"""What the recorder knows of a storage once the journal of its repeated calls is dropped."""

import pytest

from dbgext.capture.activity import Activity
from dbgext.capture.calls import Call, Operand, Origin
from dbgext.capture.options import RecordOptions
from dbgext.capture.recorder import Recorder
from dbgext.capture.templates.storages import Made, Storages, layout_of
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.memory import BufferMemory
from dbgext.tensor.view import TensorView

VIEW, CALL = TensorView(64, (4,), DTYPES["float32"]), Call("add_", 1, Origin())
JOURNALS_EPOCH, RECORDERS_SEQ = 7, 3


@pytest.mark.parametrize(("epoch", "producer"), [(JOURNALS_EPOCH, None), (JOURNALS_EPOCH + 1, RECORDERS_SEQ)])
def test_a_lost_write_hides_only_the_one_that_it_overwrote(tmp_path, epoch, producer):
    recorder, memory = Recorder(tmp_path, RecordOptions(), {}, Activity(), print), BufferMemory(b"")
    memory.watched_version = lambda low, high: epoch
    recorder.flow.output(CALL, Operand(0, VIEW), RECORDERS_SEQ, memory)
    storages, made = Storages(recorder, memory), Made(CALL, VIEW, layout_of(VIEW), False, True)
    storages.note_output(made, VIEW.address, JOURNALS_EPOCH, 1, 5).journal.append((made, 1, 5))
    storages.forget([VIEW.address])
    assert recorder.flow.edge(Operand(0, VIEW), memory).producer == producer
