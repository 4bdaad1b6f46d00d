import pytest

from llms.editor.repository import Repository


@pytest.fixture
def read():
    """Gives the repository of a folder, once that has been read."""
    opened = []

    def read(folder, **arguments):
        opened.append(repository := Repository(folder, **arguments))
        repository.start()
        repository.wait_until_read()
        return repository

    yield read
    for repository in opened:
        repository.close()
