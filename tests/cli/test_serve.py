import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest

from nspeed.utils import extras
from support.commands import assert_refused, start_ns


@contextmanager
def ns_serve(*flags, env=None):
    with start_ns("serve", "--port", 0, "-t", 1, *flags, env=env, text=True) as process:
        try:
            line = process.stderr.readline()
            found = re.fullmatch(r"Serving \S+ at http://127\.0\.0\.1:(\d+)/v1\n", line)
            assert found, line
            yield process, int(found[1])
        finally:
            process.kill()


def ask(port, path, body=None, key="sesame", hang_up=False, **headers):
    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request(
            "POST" if body else "GET", path, body and json.dumps(body), {"Authorization": f"Bearer {key}"} | headers
        )
        if hang_up:
            return connection.getresponse().readline() if body["stream"] else None
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_it_serves_with_the_key_from_the_environment_until_it_is_terminated(f32_file):
    allowed = ["--allow_origin", "HTTPS://App.test:443/", "--allow_origin", "null", "--allow_host", "LLM.test"]
    with ns_serve("-m", f32_file, "-c", 99, *allowed, "--allow_special_tokens", env={"NSPEED_API_KEY": "sesame"}) as (
        process,
        port,
    ):
        assert ask(port, "/v1/models", key="wrong")[0] == 401
        (card,) = json.loads(ask(port, "/v1/models")[1])["data"]
        assert (card["id"], card["max_model_len"]) == ("tiny-f32", 99)
        assert ask(port, "/v1/completions", {"prompt": "Hi"})[0] == 200
        senders = [{"Origin": "https://app.test"}, {"Origin": "null"}, {"Host": "llm.test"}, {"Host": "other.test"}]
        assert [ask(port, "/v1/models", **headers)[0] for headers in senders] == [200, 200, 200, 403]
        chats = [{"messages": [{"role": "user", "content": text}], "max_tokens": 0} for text in ("", "<|im_end|>")]
        empty, special = (json.loads(ask(port, "/v1/chat/completions", chat)[1])["usage"] for chat in chats)
        assert special["prompt_tokens"] == empty["prompt_tokens"] + 1
        process.send_signal(signal.SIGTERM)
        assert (process.communicate(timeout=120), process.returncode) == (("", ""), 143)


@pytest.mark.slow
def test_memory_is_flat_over_a_thousand_requests_with_hang_ups(f32_file):
    def one(number):
        hang_up = number % 5 == 0
        body = {"messages": [{"role": "user", "content": f"{number} " * (1 + number % 30)}], "ignore_eos": True}
        body |= {"max_tokens": 300 if hang_up else 6, "stream": number % 2 == 0, "logprobs": number % 3 == 0}
        body |= {"response_format": {"type": "json_object"}} if number % 7 == 0 else {}
        reply = ask(port, "/v1/chat/completions", body, hang_up=hang_up)
        assert hang_up or reply[0] == 200

    def after(numbers):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(one, numbers))
        return dict(line.rsplit(" ", 1) for line in ask(port, "/metrics")[1].splitlines())

    with ns_serve("-m", f32_file) as (process, port):
        warm, end = after(range(200)), after(range(200, 1200))
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=120), process.returncode) == (("", ""), 130)
    resident = [float(metrics["process_resident_memory_bytes"]) / 1e6 for metrics in (warm, end)]
    print(f"Resident: {resident[0]:.1f} MB, then {resident[1]:.1f} MB")
    assert float(end['nspeed_sequences_total{reason="cancelled"}']) > 100
    assert resident[1] - resident[0] < 5


def test_a_port_in_use(f32_file):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert_refused(["serve", "-m", f32_file, "--port", port], 1, f"Port {port}", "in use")


@pytest.mark.parametrize(
    "flags",
    [
        ["--api_key", ""],
        ["--host", ""],
        ["--cache_mb", "1e-9"],
        ["--max-body-mb", "nan"],
        ["--batch_size", "0"],
        ["--allow_origin", "localhost:3000"],
        ["--allow_origin", "http://a.test/page"],
        ["--allow_host", "a.test:80"],
    ],
)
def test_bad_flags(f32_file, flags):
    assert_refused(["serve", "-m", f32_file, "--port", 0, *flags], 2, flags[0].replace("-", "_")[2:])


def test_an_empty_key_in_the_environment_does_not_turn_the_check_off(f32_file, monkeypatch):
    monkeypatch.setenv("NSPEED_API_KEY", "")
    assert_refused(["serve", "-m", f32_file, "--port", 0], 2, "NSPEED_API_KEY")


def test_a_missing_library_names_the_extra(f32_file, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    assert_refused(["serve", "-m", f32_file, "--port", 0], 1, "nspeed[serve]")
