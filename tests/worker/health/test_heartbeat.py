import threading

from runner.worker.health import heartbeat


def test_a_loop_around_one_blocking_call_shows_life_only_when_the_call_returns():
    seen, blocked, release = [], threading.Lock(), threading.Lock()
    blocked.acquire()
    release.acquire()

    def look():
        for _ in range(3):
            blocked.acquire()
            seen.append(heartbeat._main_thread_has_run())
            while heartbeat._main_thread_has_run():  # until the main thread is inside its call
                pass
            release.release()

    thread = threading.Thread(target=look)
    thread.start()
    for _ in range(3):
        blocked.release()
        release.acquire()
    thread.join()
    assert seen == [True] * 3
