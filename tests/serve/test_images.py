import base64
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

import nspeed
from nspeed.media import images
from nspeed.media.processors import Prepared
from nspeed.serve.apis.history import MOST_IMAGES
from support.models import vision
from support.serving import HELLO, serving, wait_until

GREEDY = {"temperature": 0, "max_tokens": 8, "max_output_tokens": 8, "min_tokens": 8}


def file_of(image, **options):
    image.save(file := io.BytesIO(), **options or {"format": "PNG"})
    return base64.b64encode(file.getvalue()).decode()


def chat(*files):
    parts = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{one}", "detail": "low"}} for one in files
    ]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]


def block(file):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": file}}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    vision.llava(folder := tmp_path_factory.mktemp("llava"), text={"max_position_embeddings": 512})
    with serving(nspeed.convert_model(folder, folder / "f32.gguf")) as running:
        yield running


def ask(served, path, **body):
    return served.http.post(f"/v1/{path}", json=GREEDY | body).json()


def test_every_api_gives_what_generate_gives(seeing):
    texts = []
    for image in (vision.picture(1), vision.picture(2)):
        question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
        expected = seeing.model.generate(question, images=image, max_new_tokens=8, min_new_tokens=8)
        file, words = file_of(image), {"type": "text", "text": "What?"}
        parts = [{"type": "input_image", "image_url": f"data:image/png;base64,{file}"}, words | {"type": "input_text"}]
        blocks = [{"role": "user", "content": [block(file), words]}]
        choices = ask(seeing, "chat/completions", messages=chat(file), n=2)["choices"]
        assert [choice["message"]["content"] for choice in choices] == [expected.text] * 2
        assert ask(seeing, "messages", messages=blocks)["content"][0]["text"] == expected.text
        response = ask(seeing, "responses", input=[{"role": "user", "content": parts}])
        assert response["output"][0]["content"][0]["text"] == expected.text
        assert ask(seeing, "messages/count_tokens", messages=blocks)["input_tokens"] == len(expected.prompt_token_ids)
        texts.append(expected.text)
    assert texts[0] != texts[1]
    seeing.assert_no_page_is_held()


def test_timing_does_not_show_that_another_user_sent_an_image(seeing, monkeypatch):
    runs, rows = [], Prepared.rows
    monkeypatch.setattr(Prepared, "rows", lambda *given: runs.append(user) or rows(*given))
    for number, user in enumerate("aabba"):
        # No prefix is shared, so only the encoder cache can spare the tower.
        messages = [{"role": "system", "content": str(number)}, *chat(file_of(vision.picture(7)))]
        assert ask(seeing, "chat/completions", messages=messages, user=user)["choices"]
    assert runs == ["a", "b"]


def test_a_tools_image_is_seen(seeing):
    def reply(seed):
        result = {"type": "tool_result", "tool_use_id": "a", "content": [block(file_of(vision.picture(seed)))]}
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
        messages = [{"role": "user", "content": "Look"}, call, {"role": "user", "content": [result]}]
        return ask(seeing, "messages", messages=messages)["content"]

    assert reply(1) == reply(1) != reply(2)


def test_the_default_limit_admits_a_phones_photo(seeing):
    photo = file_of(vision.picture(0, 4032, 3024), format="JPEG", quality=92)
    assert len(photo) > 15e6
    assert ask(seeing, "chat/completions", messages=chat(photo))["choices"]


def test_images_that_cannot_be_used(seeing, served):
    small = file_of(Image.new("RGB", (2, 2)))
    for server, files, words in [
        (seeing, [base64.b64encode(b"Not an image").decode()], "damaged"),
        (seeing, [""], "empty"),
        (seeing, [small] * (MOST_IMAGES + 1), "limit"),
        (seeing, [file_of(Image.new("1", (5000, 5000)))] * 17, "million pixels together"),
        (served, [small], "image"),
    ]:
        error = ask(server, "chat/completions", messages=chat(*files))["error"]
        assert (error["type"], words in error["message"]) == ("invalid_request_error", True), error
        assert str(server.model.path.parent) not in error["message"]


def test_images_are_decoded_in_turn_and_text_does_not_wait_for_them(seeing, monkeypatch):
    may_go, threads, rgb = threading.Event(), [], images._rgb

    def held(image):
        threads.append(threading.get_ident())
        assert may_go.wait(120)
        return rgb(image)

    monkeypatch.setattr(images, "_rgb", held)
    file = file_of(vision.picture(1))
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block(file)]}
    part = {"type": "input_image", "image_url": f"data:image/png;base64,{file}"}
    bodies = {
        "chat/completions": {"messages": chat(file)},
        "messages": {"messages": [{"role": "user", "content": [result]}]},
        "responses": {"input": [{"role": "user", "content": [part]}]},
    }
    with ThreadPoolExecutor(6) as pool:
        try:
            replies = [pool.submit(ask, seeing, path, **body) for path, body in [*bodies.items()] * 2]
            wait_until(lambda: seeing.server._service.models.find(None).users == 6)
            assert ask(seeing, "chat/completions", messages=HELLO)["choices"]
        finally:
            may_go.set()
        assert all(reply.result()["usage"] for reply in replies)
    assert len(set(threads)) == 1
