"""The hook at process start-up, fork and exit, and the service identity that it reports."""

import signal
import socket
import sys

import httpx2
import pytest

from tests.support.processes import wait_until


def test_instrument_imports_no_sdk_or_slow_module(app):
    slow_modules = "{'anthropic', 'openai', 'botocore', 'httpx2', 'asyncio', 'duckdb'}"
    stdout, _ = app.run_script(f"cachewatch.instrument(); print({slow_modules} & set(sys.modules))")
    assert stdout == "set()\n"


def test_threads_can_resolve_the_lazy_imports_concurrently(app):
    code = """
        import threading
        barrier = threading.Barrier(8)

        def record_call():
            barrier.wait()
            record_calls()

        threads = [threading.Thread(target=record_call) for _ in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    """
    assert app.run_script(code) == ("", "")
    assert len(app.read_calls()) == 8


def test_failed_lazy_import_does_not_raise_in_the_app(app):
    _, stderr = app.run_script(
        "sys.modules['opentelemetry'] = None; cachewatch.instrument(); record_calls()"
    )
    assert stderr.count("cachewatch: internal ModuleNotFoundError") == 1


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_children_record_each_call_exactly_once(app, start_method):
    code = f"""
        import multiprocessing
        cachewatch.instrument()
        if __name__ == "__main__":
            record_calls(3)
            context = multiprocessing.get_context("{start_method}")
            child = context.Process(target=record_calls, args=(5,))
            child.start()
            child.join()
            with context.Pool(2) as pool:  # Leaving this block sends SIGTERM to the workers.
                pool.map(record_calls, [1] * 10)
    """
    assert app.run_script(code) == ("", "")
    assert len(app.read_calls()) == 18


def test_worker_threads_register_no_before_fork_callback(app):
    """A fork in progress would call only some of them, which prints errors or deadlocks."""
    code = """
        import threading
        thread_names = set()
        original_register = os.register_at_fork

        def register_and_record_thread(**callbacks):
            if "before" in callbacks:
                thread_names.add(threading.current_thread().name)
            original_register(**callbacks)

        os.register_at_fork = register_and_record_thread
        cachewatch.instrument()
        record_calls()
        assert cachewatch.flush(60)
        print(thread_names - {threading.main_thread().name})
    """
    assert app.run_script(code) == ("set()\n", "")
    assert len(app.read_calls()) == 1


def test_gunicorn_with_preload_records_master_and_worker_calls(app):
    app.write_script("""
        cachewatch.instrument()
        record_calls()

        def application(environ, start_response):
            record_calls()
            start_response("200 OK", [])
            return []
    """)
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{port_socket.getsockname()[1]}"
    options = f"--preload --workers 2 --no-control-socket --bind {address} shop:application"
    server = app.start_process(sys.executable, "-m", "gunicorn", *options.split())
    wait_until(lambda: "Listening" in server.stderr.readline())
    with httpx2.Client(trust_env=False, timeout=60) as client:
        for _ in range(10):
            client.get(f"http://{address}").raise_for_status()
    server.terminate()
    assert server.wait(60) == 0
    assert [call.service for call in app.read_calls()] == ["shop"] * 11


def test_sigterm_flushes_calls_and_terminates_the_process(app):
    process = app.start_script("record_calls(3); os.kill(os.getpid(), 15); time.sleep(90)")
    assert process.wait(60) == -signal.SIGTERM
    assert len(app.read_calls()) == 3


def test_app_sigterm_and_atexit_handlers_are_preserved(app):
    code = """
        import atexit, signal
        atexit.register(record_calls)
        record_calls()
        old_handler = signal.signal(15, lambda *args: (old_handler(*args), print("graceful")))
        os.kill(os.getpid(), 15)
        record_calls()
    """
    assert app.run_script(code) == ("graceful\n", "")
    assert len(app.read_calls()) == 3


@pytest.mark.parametrize(
    ("arguments", "variables", "expected_identity"),
    [
        ("", {}, ("shop", None, None)),
        ("", {"K_SERVICE": "run", "K_REVISION": "r7", "APP_ENV": "qa"}, ("run", "r7", "qa")),
        (
            "",
            {
                "OTEL_SERVICE_NAME": "otel",
                "OTEL_RESOURCE_ATTRIBUTES": "service.version=1%2B2, deployment.environment=prod",
                "GIT_SHA": "abc",
            },
            ("otel", "1+2", "prod"),
        ),
        ("service='api', version=41", {"OTEL_SERVICE_NAME": "otel"}, ("api", "41", None)),
    ],
)
def test_service_identity_is_resolved_from_arguments_and_environment(
    app, arguments, variables, expected_identity
):
    cleared_variables = dict.fromkeys(
        ["GITHUB_SHA", "CI_COMMIT_SHA", "GIT_COMMIT", "ENVIRONMENT"], ""
    )
    app.run_script(
        f"cachewatch.instrument({arguments}); record_calls()", **cleared_variables | variables
    )
    assert [(call.service, call.version, call.environment) for call in app.read_calls()] == [
        expected_identity
    ]
