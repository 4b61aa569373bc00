from itertools import count

import pytest

from tests.data.kit import Run, write_rows


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """`run(rows, template, **settings)` prepares rows from a JSON Lines file. A list of turns stands for its row."""
    folder, numbers = tmp_path_factory.mktemp("rows"), count()

    def run(rows, template=None, **settings):
        rows = [{"messages": row} if isinstance(row, list) else row for row in rows]
        return Run(write_rows(folder / f"rows{next(numbers)}.jsonl", rows), template, **settings)

    return run
