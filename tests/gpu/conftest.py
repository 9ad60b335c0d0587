import pytest
from gpu_tasks import Task, Tasks


@pytest.fixture(scope="session", autouse=True)
def tasks(request, tmp_path_factory):
    """Start the commands of all the chosen tests, those that take longest first."""
    started = Tasks(tmp_path_factory.mktemp("gpu"))
    cases = [item.callspec.params for item in request.session.items if hasattr(item, "callspec")]
    wanted = [value for case in cases for value in case.values() if isinstance(value, Task)]
    for task in sorted(wanted, key=lambda task: "compile" not in str(task)):
        started.start(task)
    yield started
    started.close()
