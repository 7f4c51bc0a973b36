"""What is particular to Gemma 4: its per-layer table, its chats, and the shapes that are refused."""

import numpy as np
import pytest
import tokenizers
import transformers
from convert.models.cases.gemma4 import E2B, EXPERTS, FULL, SLIDING, UNUSUAL, write_gemma4

import nspeed
from nspeed.convert.config import Config
from nspeed.convert.families import tensor_map_for
from nspeed.formats.model_file import ModelFile
from nspeed.quantize.calibration.text import calibration_windows
from nspeed.quantize.options import USUAL_WINDOWS, QuantizeOptions
from support.models.checkpoints import TRAINING_TEXT, VOCAB_SIZE, reference_logits
from support.models.family_cases import TOKENS

TABLE = "per_layer_token_embd.weight"


@pytest.mark.parametrize("settings", [E2B, UNUSUAL, UNUSUAL | EXPERTS], ids=["e2b", "unusual", "experts"])
def test_chunks_past_the_window_give_transformers_logits_and_embeddings_are_refused(tmp_path, settings):
    path = nspeed.convert_model(write_gemma4(tmp_path, "gemma4_text", settings), tmp_path / "model.gguf")
    with nspeed.load(path, threads=1, prompt_chunk=5) as model:
        np.testing.assert_allclose(model.logits(TOKENS), reference_logits(tmp_path, TOKENS), rtol=0, atol=1e-4)
        with pytest.raises(nspeed.OptionError, match="needs the prompt's tokens"):
            model.generate(inputs_embeds=np.zeros((3, 64), np.float32), max_new_tokens=1)


@pytest.mark.parametrize("method", ["rtn", "auto"])
def test_the_per_layer_table_gets_about_the_bits_of_the_layers(tmp_path, monkeypatch, method):
    monkeypatch.setitem(USUAL_WINDOWS, "auto", 2)
    folder = write_gemma4(tmp_path, "gemma4_text", E2B | {"hidden_size_per_layer_input": 64})
    with ModelFile(nspeed.quantize_model(folder, tmp_path / "int4.gguf", method=method, threads=1)) as file:
        assert file.weights[TABLE].format.bits in ((4,) if method == "rtn" else (4, 5))


@pytest.mark.parametrize("adds_bos", [True, False], ids=["base", "it"])
def test_a_text_starts_with_bos_and_a_chat_has_the_ids_that_transformers_gives(tmp_path, shared_data, adds_bos):
    folder = write_gemma4(tmp_path, "gemma4", E2B)
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|turn>", "<turn|>", "<|channel>", "<channel|>"]
    pieces = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(set(TRAINING_TEXT.replace(" ", "▁")))]
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("e", "r")]
    vocab = {piece: index for index, piece in enumerate([*pieces, *map("".join, merges)])}
    assert len(vocab) <= VOCAB_SIZE
    theirs = transformers.GemmaTokenizer(vocab=vocab, merges=merges, add_bos_token=adds_bos)
    theirs.add_tokens([tokenizers.AddedToken(token, special=True) for token in specials[5:]], special_tokens=True)
    theirs.chat_template = (shared_data / "current" / "templates" / "gemma-4-E2B-it.jinja").read_text()
    theirs.save_pretrained(folder)
    turns = {"system": "Be brief.", "user": "Hello, the 世界", "assistant": "the fox\n\njumps"}
    messages = [{"role": role, "content": text} for role, text in (*turns.items(), ("user", "  then?"))]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    with nspeed.load(nspeed.convert_model(folder, tmp_path / "model.gguf"), threads=1) as model:
        assert model.tokenizer.encode(TRAINING_TEXT) == [2, *theirs.encode(TRAINING_TEXT, add_special_tokens=False)]
        assert {window[0] for window in calibration_windows(QuantizeOptions(), model.tokenizer, 64)} == {2}
        assert model.tokenizer.encode_chat(messages) == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"enable_moe_block": True}, "lacks num_experts"),
        ({"enable_moe_block": True, "num_experts": 2, "top_k_experts": 3, "moe_intermediate_size": 8}, "top_k_experts"),
        ({"use_bidirectional_attention": "all"}, 'use_bidirectional_attention to "all"'),
        ({"num_kv_shared_layers": 25}, "needs an earlier one"),
        ({"num_kv_shared_layers": 99}, "needs an earlier one"),
        ({"per_layer_config": {"05": {"head_dim": 64}}}, "must have the same heads"),
        ({"per_layer_config": {"05": {"intermediate_size": 64}}}, "intermediate_size to 64"),
        ({"per_layer_config": {"30": {}}}, "numbered 0 to 29"),
        ({"rope_parameters": {"rope_theta": 1e4}}, "a section for full_attention"),
        ({"rope_parameters": {FULL: {"rope_type": "yarn"}, SLIDING: {}}}, 'rope_type to "yarn"'),
    ],
)
def test_a_shape_that_is_not_built_is_refused_by_name(values, message):
    with pytest.raises(nspeed.CheckpointError, match=message):
        tensor_map_for(Config({"model_type": "gemma4", "text_config": values}, "config.json"))


def test_blocks_that_share_keys_and_values_take_no_room_in_the_cache(tmp_path):
    def page_bytes(shared):
        folder = write_gemma4(tmp_path / str(shared), "gemma4_text", E2B | {"num_kv_shared_layers": shared})
        with nspeed.load(nspeed.convert_model(folder, folder / "model.gguf"), threads=1) as model:
            return model.engine.pages.program.page_bytes

    assert 2 * page_bytes(2) == page_bytes(0)
