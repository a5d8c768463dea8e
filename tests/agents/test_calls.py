import asyncio
import contextvars
import itertools
import random
import signal
import subprocess
import sys
import threading
import time
from email.utils import formatdate
from functools import partial

import pytest

from evalkit.agents import calls
from evalkit.agents.calls import Budget, Caller, Rejected
from evalkit.agents.event_loop import finish_all, in_thread, run_sync
from evalkit.agents.outages import http_fault
from evalkit.records.errors import SpendCapReached, Unavailable


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(calls, "FIRST_WAIT_S", 0.0001)


def call_each(attempt, count, *, concurrency=8, budget=None, timeout_s=None):
    """The result or exception of each call, and the number of attempts made."""
    budget = budget or Budget()

    async def main():
        caller = Caller(concurrency=concurrency, budget=budget, timeout_s=timeout_s)
        return await asyncio.gather(*(caller.call(partial(attempt, n)) for n in range(count)), return_exceptions=True)

    return run_sync(main()), budget.calls


def test_one_fault_in_ten_loses_none_of_two_thousand_calls():
    rng = random.Random(1)

    async def attempt(number):
        await asyncio.sleep(0)
        if rng.random() < 0.1:
            raise Unavailable("HTTP 500")
        return number

    results, attempts = call_each(attempt, 2000, concurrency=64)
    assert results == list(range(2000))
    assert 2150 < attempts < 2300


@pytest.mark.parametrize("concurrency", [1, 8, 64])
def test_an_outage_is_given_up_after_a_few_hundred_attempts_whatever_the_queue(concurrency):
    async def attempt(number):
        await asyncio.sleep(0)
        raise Unavailable("HTTP 503")

    results, attempts = call_each(attempt, 5000, concurrency=concurrency)
    assert {(type(result), str(result)) for result in results} == {(Unavailable, "HTTP 503")}
    assert attempts < 64 * 7 + 50 * 3


def test_a_service_that_fails_slowly_is_given_up_by_the_clock(monkeypatch):
    monkeypatch.setattr(calls, "PATIENCE_S", 0.01)

    async def attempt(number):
        await asyncio.sleep(60)

    results, attempts = call_each(attempt, 100, concurrency=4, timeout_s=0.02)
    assert {str(result) for result in results} == {"no answer within 0.02 s"}
    assert attempts <= 4 * 3 + 3


@pytest.mark.parametrize(("concurrency", "answered"), [(1, 0), (8, 0), (8, 20)])
def test_a_service_that_goes_silent_is_given_up_after_one_short_second_try(concurrency, answered):
    waits = []

    async def attempt(number):
        if number >= answered:
            started = time.monotonic()
            try:
                await asyncio.sleep(60)
            finally:
                waits.append(time.monotonic() - started)

    results, _ = call_each(attempt, 100, concurrency=concurrency, timeout_s=0.5)
    assert {str(result) for result in results[answered:]} == {"no answer within 0.5 s"}
    assert len(waits) <= 2 * concurrency
    assert sum(wait > 0.45 for wait in waits) <= concurrency


def test_a_first_call_that_hangs_once_stops_nothing():
    attempts = itertools.count()

    async def attempt(number):
        await asyncio.sleep(60 if next(attempts) == 0 else 0.02)
        return number

    assert call_each(attempt, 10, concurrency=1, timeout_s=0.5) == (list(range(10)), 11)


@pytest.mark.parametrize("concurrency", [1, 8])
@pytest.mark.parametrize("fault", [Unavailable, Rejected])
def test_ten_repeats_of_a_trace_that_always_fails_do_not_stop_the_rest(concurrency, fault):
    async def attempt(number):
        if number < 10:
            raise fault("HTTP 500")
        return number

    results, _ = call_each(attempt, 30, concurrency=concurrency)
    assert results[10:] == list(range(10, 30))


def test_a_permanent_fault_stops_every_call_at_once():
    async def attempt(number):
        await asyncio.sleep(0)
        raise Unavailable("HTTP 401", retry=False)

    results, attempts = call_each(attempt, 100)
    assert {str(result) for result in results} == {"HTTP 401"}
    assert attempts == 8


def test_concurrency_settles_near_the_sixteen_that_the_service_takes():
    in_flight, seen = 0, []

    async def attempt(number):
        nonlocal in_flight
        full = in_flight >= 16
        in_flight += not full
        seen.append(in_flight)
        for _ in range(2 if full else 20):
            await asyncio.sleep(0)
        if full:
            raise Unavailable("HTTP 429", throttled=True)
        in_flight -= 1
        return number

    results, attempts = call_each(attempt, 1000, concurrency=64)
    assert results == list(range(1000))
    assert attempts < 1000 + 48 + 60
    assert max(seen[-200:-50]) == 16


@pytest.mark.parametrize(("answered", "lost"), [(0, 5), (1, 0)])
def test_a_spent_quota_is_waited_out_only_if_the_service_has_answered(monkeypatch, answered, lost):
    monkeypatch.setattr(calls, "PATIENCE_S", 0)
    attempts = itertools.count()

    async def attempt(number):
        if answered <= next(attempts) < 10:
            raise Unavailable("HTTP 429", throttled=True)

    results, _ = call_each(attempt, 5, concurrency=1)
    assert sum(isinstance(result, Unavailable) for result in results) == lost


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt])
def test_an_exit_raised_in_a_task_still_lets_teardown_run(kind):
    steps = []

    async def agent():
        raise kind

    async def main():
        try:
            await asyncio.create_task(agent())
        finally:
            steps.append(await asyncio.sleep(0, "torn down"))

    with pytest.raises(kind):
        run_sync(main())
    assert steps == ["torn down"]


def test_retry_after_is_waited_for():
    times = []

    async def attempt(number):
        times.append(time.monotonic())
        if len(times) == 1:
            raise Unavailable("HTTP 429", throttled=True, retry_after_s=0.2)

    call_each(attempt, 1)
    assert times[1] - times[0] >= 0.199


def test_a_wait_of_an_hour_is_not_sat_out():
    async def attempt(number):
        raise Unavailable("HTTP 429", throttled=True, retry_after_s=3600)

    results, attempts = call_each(attempt, 20, concurrency=1)
    assert (str(results[-1]), attempts) == ("HTTP 429 (asked to wait 3600 s)", 1)


def test_other_exceptions_pass_through_without_a_retry():
    async def attempt(number):
        raise TimeoutError("the agent's own")

    results, attempts = call_each(attempt, 1, timeout_s=60)
    assert (type(results[0]), attempts) == (TimeoutError, 1)


def test_the_cap_on_calls_is_exact():
    async def attempt(number):
        return number

    results, attempts = call_each(attempt, 10, budget=Budget(max_calls=4))
    assert (results[:4], attempts) == ([0, 1, 2, 3], 4)
    assert all(isinstance(result, SpendCapReached) for result in results[4:])


def test_ten_dimes_reach_a_cap_of_one_dollar():
    budget = Budget(max_usd=1)
    for _ in range(10):
        budget.start_call()
        budget.spend(0.1)
    with pytest.raises(SpendCapReached, match=r"\$1 "):
        budget.start_call()


@pytest.mark.parametrize(
    ("status", "body", "retry"),
    [
        (401, "", False),
        (403, "", False),
        (429, '{"error": {"code": "insufficient_quota"}}', False),
        (400, "Your credit balance is too low", False),
        (429, "slow down", True),
        (408, "", True),
        (529, "overloaded", True),
    ],
)
def test_only_faults_that_can_pass_are_retried(status, body, retry):
    assert http_fault(status, body).retry is retry


def test_a_bad_request_says_nothing_about_the_service():
    assert http_fault(400, "unknown key") is None


def test_retry_after_is_read_in_seconds_milliseconds_and_as_a_date():
    def wait(**headers):
        return http_fault(429, "", {name.replace("_", "-"): value for name, value in headers.items()}).retry_after_s

    assert wait(Retry_After="2") == 2
    assert wait(Retry_After="2", retry_after_ms="1500") == 1.5
    assert wait(Retry_After=formatdate(time.time() + 100, usegmt=True)) == pytest.approx(100, abs=10)
    assert [wait(Retry_After="soon"), wait(Retry_After="nan"), wait()] == [None] * 3


def test_run_sync_works_inside_a_running_loop():
    async def outer():
        return run_sync(asyncio.sleep(0, "inner"))

    assert asyncio.run(outer()) == "inner"


def test_a_module_level_lock_survives_from_one_run_to_the_next():
    lock = asyncio.Lock()

    async def contend():
        async with lock:
            return await asyncio.sleep(0, 1)

    assert [run_sync(finish_all([contend(), contend()])) for _ in range(2)] == [[1, 1], [1, 1]]


def test_finish_all_lets_the_others_end_before_it_raises():
    ended = []

    async def slow():
        await asyncio.sleep(0.01)
        ended.append("slow")

    async def capped():
        raise SpendCapReached

    with pytest.raises(SpendCapReached):
        run_sync(finish_all([capped(), slow()]))
    assert ended == ["slow"]


def test_a_thread_sees_the_callers_context_and_may_start_its_own_loop():
    variable = contextvars.ContextVar("variable")

    async def main():
        variable.set("set")
        return await in_thread(lambda: asyncio.run(asyncio.sleep(0, variable.get())))

    assert run_sync(main()) == "set"


def test_threads_are_reused():
    async def main():
        return {await in_thread(threading.get_ident) for _ in range(50)}

    assert len(run_sync(main())) == 1


def test_sys_exit_in_a_thread_reaches_the_caller():
    with pytest.raises(SystemExit, match="3"):
        run_sync(in_thread(sys.exit, 3))


def test_hung_threads_neither_starve_later_calls_nor_keep_the_process_alive():
    script = """
import asyncio, time
from evalkit.agents.event_loop import in_thread, run_sync
async def main():
    await asyncio.wait([asyncio.create_task(in_thread(time.sleep, 600)) for _ in range(100)], timeout=0.05)
    return await in_thread(str, "answered")
print(run_sync(main()))
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (finished.stdout, finished.stderr) == ("answered\n", "")


@pytest.mark.parametrize("entry", ["run_sync(main())", "asyncio.run(inside())"])
@pytest.mark.parametrize("first", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_lets_teardown_finish_even_when_sigterm_follows(first, entry):
    script = f"""
import asyncio, os, signal
from evalkit.agents.event_loop import run_sync
signal.signal(signal.SIGHUP, signal.SIG_DFL)
async def main():
    try:
        os.kill(os.getpid(), {int(first)})
        await asyncio.sleep(600)
    finally:
        os.kill(os.getpid(), signal.SIGTERM)
        await asyncio.sleep(0.05)
        print("torn down")
async def inside():
    run_sync(main())
try:
    {entry}
except KeyboardInterrupt:
    print("interrupted")
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert finished.stdout == "torn down\ninterrupted\n"


def test_under_nohup_a_closed_terminal_does_not_stop_the_run():
    async def hang_up():
        signal.raise_signal(signal.SIGHUP)
        return await asyncio.sleep(0, "finished")

    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert run_sync(hang_up()) == "finished"
    finally:
        signal.signal(signal.SIGHUP, previous)
