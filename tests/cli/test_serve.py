import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest

import nspeed
from nspeed.utils import extras
from support.commands import assert_refused, start_ns
from support.models.checkpoints import tiny_checkpoint
from support.mutations import TINY_FILE


@contextmanager
def ns_serve(*flags, env=None):
    with start_ns("serve", "--port", 0, "-t", 1, *flags, env=env, text=True) as process:
        try:
            line = process.stderr.readline()
            found = re.fullmatch(r"Serving .+ at http://127\.0\.0\.1:(\d+)/v1\n", line)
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


def test_it_serves_several_models_by_their_files_names(f32_file):
    with ns_serve("-m", f32_file, "-m", TINY_FILE, "-c", 10**6) as (_, port):
        cards = json.loads(ask(port, "/v1/models")[1])["data"]
        assert [(card["id"], card["loaded"]) for card in cards] == [("tiny-f32", True), (TINY_FILE.stem, False)]
        reply = json.loads(ask(port, "/v1/completions", {"model": TINY_FILE.stem, "prompt": "Hi"})[1])
        assert reply["model"] == TINY_FILE.stem


def test_a_draft_model_changes_no_reply(f32_file):
    def reply_and_steps(draft):
        with ns_serve("-m", f32_file, "--draft", draft) as (_, port):
            body = {"prompt": "Hi", "max_tokens": 40, "temperature": 0, "logprobs": 2, "ignore_eos": True}
            reply = json.loads(ask(port, "/v1/completions", body)[1])
            steps = re.search(r"^nspeed_steps_total (\S+)", ask(port, "/metrics")[1], re.MULTILINE)
        return (reply["choices"], reply["usage"]), float(steps[1])

    (plain, every_step), (drafted, _) = reply_and_steps("off"), reply_and_steps(f32_file)
    assert (drafted, every_step) == (plain, 40)


def test_a_long_prompt_outlasts_a_restart_for_its_user_alone(f32_file, tmp_path):
    def replies(*users):
        with ns_serve("-m", long_file, "-m", f32_file, "--prompt_cache", tmp_path / "kept") as (process, port):
            bodies = [body | {"metadata": {"user_id": user}} for user in users]
            found = [json.loads(ask(port, "/v1/messages", one)[1]) for one in bodies]
            process.send_signal(signal.SIGTERM)
            process.communicate(timeout=120)
        return [(reply["content"], reply["usage"]["cache_read_input_tokens"] >= 256) for reply in found]

    long_file = nspeed.convert_model(
        tiny_checkpoint(tmp_path / "long", max_position_embeddings=512), tmp_path / "l.gguf"
    )
    body = {"messages": [{"role": "user", "content": "x" * 300}], "max_tokens": 9, "temperature": 0}
    ((content, cached),) = replies("a")
    assert (cached, replies("b", "a")) == (False, [(content, False), (content, True)])


def test_a_template_and_its_variables_come_from_the_flags(f32_file, tmp_path):
    (template := tmp_path / "own.jinja").write_text("{{ 'x' * count }}")
    with ns_serve("-m", f32_file, "--chat_template", template, "--chat_template_kwargs", '{"count": 7}') as (_, port):
        counted = ask(port, "/v1/messages/count_tokens", {"messages": [{"role": "user", "content": "Hi"}]})
    assert json.loads(counted[1]) == {"input_tokens": 7}


def test_several_models_are_checked_at_the_start(f32_file, tmp_path):
    (damaged := tmp_path / "damaged.gguf").write_bytes(f32_file.read_bytes()[:-100])
    start = ["serve", "--port", 0, "-m", f32_file, "-m"]
    assert_refused([*start, damaged], 1, "damaged.gguf")
    assert_refused([*start, f32_file], 2, "Two models are named")
    assert_refused([*start, TINY_FILE, "--served_model_name", "a"], 2, "once for each")
    assert_refused([*start, TINY_FILE, "--tokenizer", tmp_path], 2, "--tokenizer belongs to one model")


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
