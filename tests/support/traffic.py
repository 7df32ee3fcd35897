import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.server import wait_for


@contextmanager
def steadily(*sends):
    """Calls each with 0, 1, 2... in a thread. Gives what they return, and a wait for more."""
    done, results = threading.Event(), [[] for _ in sends]

    def repeat(send, into):
        while not done.wait(0.002):
            into.append(send(len(into)))

    def wait_for_more():
        marks = [len(each) + 2 for each in results]
        wait_for(lambda: all(map(int.__le__, marks, map(len, results))), "more traffic")

    with ThreadPoolExecutor() as pool:
        running = [pool.submit(repeat, *each) for each in zip(sends, results, strict=True)]
        try:
            yield results, wait_for_more
        finally:
            done.set()
            for each in running:
                each.result()
