import json

import httpx

import nspeed
from support.commands import ns_ok, run_and_list_imports
from support.ranks import finish, ns_on_ranks, start_ranks


def test_a_conversation_is_read_and_printed_once(int4_file):
    args, typed = ("run", "-m", int4_file, "-i", "-n", 4, "-t", 1), "Hello\nAnd then?\n"
    alone = ns_ok(*args, input=typed)
    assert ns_on_ranks(2, *args, input=typed) == (0, alone.stdout, alone.stderr)


def test_the_benchmark_gives_one_document(int4_file):
    script = (
        "from nspeed.tools.bench import run; run.measure_limits = lambda threads: {}\n"
        "from nspeed.cli.bench import command; command()"
    )
    flags = ("-m", int4_file, "-p", 8, "-n", 2, "--num_iter", 1, "--pin_threads", "--profile", "--json")
    code, stdout, stderr = finish(start_ranks(2, "-c", script, *flags))
    assert (code, stderr) == (0, "")
    report = json.loads(stdout)
    assert (report["ranks"], len(report["results"])) == (2, 1)
    assert {"gather", "matmul attn_q+attn_k+attn_v"} <= report["results"][0]["profile"]["decode"].keys()


def test_the_server_finishes_its_reply_when_the_job_is_terminated(int4_file):
    with nspeed.load(int4_file, threads=1) as model:
        expected = model.generate("Hello", max_new_tokens=100, eos_token_id=[]).text
    body = {"prompt": "Hello", "max_tokens": 100, "n": 8, "temperature": 0, "ignore_eos": True, "stream": True}
    flags = ("-m", int4_file, "--port", 0, "-t", 1, "--batch_size", 2, "--shutdown_seconds", 200)
    job = start_ranks(2, "-m", "nspeed", "serve", *flags)
    try:
        url = job.stderr.readline().split()[-1]
        with httpx.stream("POST", f"{url}/completions", json=body, trust_env=False, timeout=120) as response:
            job.terminate()
            *events, last = (line.removeprefix("data: ") for line in response.iter_lines() if line)
    except BaseException:
        job.terminate()
        raise
    finally:
        ending = finish(job)
    texts = [""] * 8
    for event in events:
        (choice,) = json.loads(event)["choices"]
        texts[choice["index"]] += choice["text"]
    assert (texts, last) == ([expected] * 8, "[DONE]")
    assert ending == (143, "", "")


def test_a_bad_flag_or_file_gives_one_message():
    for flags, expected, cause in ((["--nope"], 2, "--nope"), (["-m", "gone.gguf", "-p", "Hi"], 1, "gone.gguf")):
        code, stdout, stderr = ns_on_ranks(2, "run", *flags)
        assert (code, stdout, stderr.count("Error: "), stderr.count(cause)) == (expected, "", 1, 1), stderr


def test_a_missing_extra_is_named_once(f32_file):
    script = "import sys; sys.modules['mpi4py'] = None; from nspeed.cli.run import command; command()"
    code, stdout, stderr = finish(start_ranks(2, "-c", script, "-m", f32_file, "-p", "Hi"))
    assert (code, stdout, len(stderr.splitlines())) == (1, "", 1)
    assert "nspeed[mpi]" in stderr


def test_one_process_does_not_import_mpi(f32_file):
    _, imported = run_and_list_imports("run", "-m", f32_file, "-p", "Hi", "-n", 1, "-t", 1)
    assert "nspeed" in imported
    assert "mpi4py" not in imported
