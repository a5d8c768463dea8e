"""Using a judge in a test, without the rest of the gate."""

from contextlib import ExitStack, asynccontextmanager, contextmanager
from types import SimpleNamespace

from evalkit.agents.workers import Workers
from evalkit.integrations.connect import connect_judge
from evalkit.store.parsing import raise_problems


@contextmanager
def connected(source, folder):
    with ExitStack() as stack:
        yield connect_judge(source, folder, lambda: stack.enter_context(Workers()))


def check_judge(source, *, names, folder):
    with connected(source, folder) as judge:
        raise_problems(judge.problems(names))


def identify(source, *, names, folder):
    with connected(source, folder) as judge:
        judge.problems(names)
        return judge.identity(names)


@asynccontextmanager
async def open_judge(source, *, names, folder, concurrency, budget):
    with connected(source, folder) as judge:
        raise_problems(judge.problems(names))
        async with judge.open(concurrency, budget) as score:
            yield SimpleNamespace(score=score)
