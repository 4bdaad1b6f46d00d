import concurrent.futures

import pytest

from llms.editor.repository import Repository


@pytest.fixture(scope="module")
def close_soon():
    """Closing waits until the watcher next looks up, and the next test need not wait with it."""
    closing = []
    with concurrent.futures.ThreadPoolExecutor(16) as threads:
        yield lambda repository: closing.append(threads.submit(repository.close))
    for each in closing:
        each.result()


@pytest.fixture
def read(close_soon):
    """Gives the repository of a folder, once that has been read."""
    opened = []

    def read(folder, **arguments):
        opened.append(repository := Repository(folder, **arguments))
        repository.start()
        repository.wait_until_read()
        return repository

    yield read
    for repository in opened:
        close_soon(repository)
