from dataclasses import replace

import anthropic
import pytest

import nspeed
from nspeed.serve import preprocess
from support.models.checkpoints import tiny_checkpoint
from support.scripted import saying
from support.serving import PLAIN, serving

# It shows everything that a chat can hold, so a prompt tells what became of a request.
TEMPLATE = (
    "{% for tool in tools or [] %}[tool]{{ tool.function.name }}: {{ tool.function.description }}\n{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}"
    '<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("served") / "tiny", max_position_embeddings=1024)


@pytest.fixture(scope="session")
def f32_file(checkpoint):
    return nspeed.convert_model(checkpoint, checkpoint.parent / "tiny.gguf")


@pytest.fixture(scope="module")
def served(f32_file):
    with serving(f32_file) as running:
        yield running


@pytest.fixture(scope="module")
def alone(f32_file):
    """The same model, with no server around it."""
    with nspeed.load(f32_file, threads=1, prefix_cache=False) as model:
        yield model


@pytest.fixture(scope="module")
def chatting(f32_file):
    """A server with a key, whose model can think and call tools."""
    with serving(f32_file, TEMPLATE, api_key="sesame") as running:
        yield running


@pytest.fixture
def claude(chatting):
    """Anthropic's client, which checks every reply against the API's definition."""
    with anthropic.Anthropic(
        base_url=str(chatting.http.base_url),
        api_key="sesame",
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(**PLAIN),
        _strict_response_validation=True,
    ) as client:
        yield client


class Script:
    def __init__(self):
        self.replies, self.prompts = [], []

    def __call__(self, *replies):
        self.replies[:] = replies


@pytest.fixture
def script(chatting, monkeypatch):
    """Call it with the replies that the model is to give, the last of which repeats. It notes the prompts."""
    script, tokenizer, generation = Script(), chatting.model.tokenizer, preprocess.Generation

    def scripted(context, ids, **chat):
        script.prompts.append(tokenizer.decode(ids).replace("<|endoftext|>", "|"))
        text = script.replies.pop(0) if len(script.replies) > 1 else script.replies[0]
        options = replace(context.options, logits_processor=(saying(tokenizer, text),))
        return generation(replace(context, options=options), ids, **chat)

    script("Fine.")
    monkeypatch.setattr(preprocess, "Generation", scripted)
    return script
