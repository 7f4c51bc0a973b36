"""Remakes splits.json: how llama.cpp's own tokenizer cuts our texts under each name of a pre-tokenizer.

python tests/convert/tokenizer/make_splits.py PATH/libllama.so PATH/src/llama-vocab.cpp
"""

import ctypes
import json
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import gguf

sys.path.append(str(Path(__file__).parents[2]))
from support.telling_vocabulary import TEXTS, piece_lengths, telling_vocabulary

_VOCAB_ONLY_AT = 72  # In llama_model_params.


class ModelParams(ctypes.Structure):
    _fields_ = (("data", ctypes.c_uint8 * 256),)


def write_vocabulary(path, name):
    tokens, types, merges = telling_vocabulary(name)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("whitespace" if name == "whitespace" else "gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges(merges)
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    if name == "soprano":
        writer.add_unk_token_id(0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def llama_cpp_ids(llama, path, texts):
    llama.llama_model_default_params.restype = ModelParams
    llama.llama_model_load_from_file.restype = llama.llama_model_get_vocab.restype = ctypes.c_void_p
    params = llama.llama_model_default_params()
    params.data[_VOCAB_ONLY_AT] = 1
    model = ctypes.c_void_p(llama.llama_model_load_from_file(bytes(path), params))
    vocabulary, ids = ctypes.c_void_p(llama.llama_model_get_vocab(model)), (ctypes.c_int32 * 4096)()
    found = [
        ids[: llama.llama_tokenize(vocabulary, data, len(data), ids, len(ids), True, True)]
        for data in map(str.encode, texts)
    ]
    llama.llama_model_free(model)
    return found


def main(library, source):
    llama, groups = ctypes.CDLL(library), defaultdict(list)
    names = set(re.findall(r'tokenizer_pre == "(.+?)"', Path(source).read_text(encoding="utf-8")))
    with tempfile.TemporaryDirectory() as scratch:
        for name in sorted(names):
            write_vocabulary(path := Path(scratch, "vocabulary.gguf"), name)
            found = llama_cpp_ids(llama, path, TEXTS.values())
            groups[" ".join(piece_lengths(ids, name) for ids in found)].append(name)
    splits = {" ".join(names): lengths for lengths, names in groups.items()}
    Path(__file__).with_name("splits.json").write_text(json.dumps(splits, indent=0) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
