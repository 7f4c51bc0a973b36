"""A chat with a hybrid model resumes from a saved state, and runs only what is new."""

import pytest

import nspeed
from nspeed.runtime.cache.prefix_cache import shared_length
from support.models.gated_delta import write_text
from support.serving import serving, watched_steps

# As in templates of reasoning models, the prompt opens a thought, and a reply in the history has none.
OUR_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content.split('</thought>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<thought>"
    "{{ '</thought>' if enable_thinking is false else 'Let me see.' }}\n{% endif %}"
)
SYSTEM = {"role": "system", "content": "Sort the parcels by weight, and then by street. " * 14}
OPENING = "<|im_start|>assistant\n"
FEW = {"max_new_tokens": 12, "min_new_tokens": 12, "logprobs": True, "draft": "off"}  # Guesses would be counted.


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Its state is large beside a page, as in real models, so that few are saved at the regular spacing."""
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "max_position_embeddings": 4096}
    folder = write_text(tmp_path_factory.mktemp("hybrid"), **sizes)
    return nspeed.convert_model(folder, folder / "f32.gguf")


@pytest.fixture(params=["ours", "Qwen3.5-4B", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"])
def template(request):
    if request.param == "ours":
        return OUR_TEMPLATE
    return (request.getfixturevalue("shared_data") / "current" / "templates" / f"{request.param}.jinja").read_text()


def tokens_run(model, call):
    """The prompt's tokens that a call for `FEW` tokens runs, and its result."""
    with watched_steps(model) as (steps, _):
        result = call()
    return sum(count for step in steps for _, count in step) - (FEW["max_new_tokens"] - 1), result


def assert_turns_run_only_what_is_new(model, answer):
    """`answer` replies to a chat, and returns the length of its prompt."""
    chat = [SYSTEM, user("Where does the heavy one go? " * 8)]
    answer(chat)
    for turn in range(5):
        reply = {"role": "assistant", "content": f"To street {turn}.", "reasoning_content": "It is heavy. " * 9}
        chat += [reply, user("And the next? " * 5 * turn + "Well?")]
        before, opening, _ = model.tokenizer.chat_text(chat).rpartition(OPENING)[0].rpartition(OPENING)
        count, prompt_tokens = tokens_run(model, lambda chat=chat: answer(chat))
        assert 0 < count <= prompt_tokens - len(model.tokenizer.encode(before + opening))


@pytest.mark.parametrize("thinks", [True, False])
def test_later_turns_run_only_the_last_reply_and_the_new_message(path, template, thinks):
    with nspeed.load(path, threads=1) as model, nspeed.load(path, threads=1, prefix_cache=False) as fresh:
        assert model.engine.states.spacing > 500
        model.tokenizer.chat_template, results = template, []
        options = FEW if thinks else FEW | {"chat_template_kwargs": {"enable_thinking": False}}

        def answer(chat):
            results.append(model.generate(chat, **options))
            return len(results[-1].prompt_token_ids)

        assert_turns_run_only_what_is_new(model, answer)
        assert results[-1].logprobs == fresh.generate(results[-1].prompt_token_ids, **FEW).logprobs


def test_an_agent_runs_only_what_its_template_has_changed(path, template):
    """Some templates keep the thoughts between calls, and drop them all at the user's next message."""
    tools = [{"type": "function", "function": {"name": "weigh", "parameters": {"type": "object", "properties": {}}}}]
    call = {"role": "assistant", "content": "", "reasoning_content": "Weigh it. " * 4}
    call["tool_calls"] = [{"type": "function", "function": {"name": "weigh", "arguments": {}}}]
    with nspeed.load(path, threads=1) as model:
        model.tokenizer.chat_template, chat, before = template, [SYSTEM], []
        for results in ([9, 400, 9, 150, 9], [200, 9, 9, 9], [9]):
            turns = [[call, {"role": "tool", "content": "7" * length}] for length in results]
            for turn in [[user("Which is the heaviest?")], *turns]:
                chat += turn
                prompt = model.tokenizer.encode(model.tokenizer.chat_text(chat, tools=tools), False)
                assert model.generate(prompt, **FEW | {"draft": "auto"}).timings.reused_tokens == shared_length(
                    before, prompt
                )
                before = prompt
            chat.append({"role": "assistant", "content": "The first."})


def test_so_do_those_through_the_server(path, template):
    with serving(path, template, prompt_chunk=128, draft="off") as served:
        options = {"max_tokens": 12, "extra_body": {"min_tokens": 12}}
        assert_turns_run_only_what_is_new(served.model, lambda chat: served.chat(chat, **options).usage.prompt_tokens)


def test_chats_with_one_system_prompt_run_only_their_own_messages(path, template):
    with nspeed.load(path, threads=1) as model:
        model.tokenizer.chat_template = template
        model.generate([SYSTEM, user("Which is first? " * 20)], **FEW)
        for question in ("Is it raining?", "Count them. " * 30):
            chat = [SYSTEM, user(question)]
            count, _ = tokens_run(model, lambda chat=chat: model.generate(chat, **FEW))
            text = model.tokenizer.chat_text(chat)
            assert count == len(model.tokenizer.encode(text[text.index(question.strip()) :], False))


def test_a_state_is_saved_where_two_plain_prompts_part(path):
    shared = list(range(10, 310))
    with nspeed.load(path, threads=1) as model:
        reused = [model.generate(shared + [token] * 50, **FEW).timings.reused_tokens for token in (5, 6, 7, 8)]
    assert reused == [0, 0, 300, 300]
