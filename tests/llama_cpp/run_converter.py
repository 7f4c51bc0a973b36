"""python run_converter.py LLAMA_CPP_FOLDER CHECKPOINT...: llama.cpp's converter writes theirs.gguf in each checkpoint.

For a checkpoint with a processor, it also writes mmproj-theirs.gguf.

It brings its own version of the gguf package, so it needs a process of its own.
"""

import json
import sys
import traceback
from pathlib import Path


def main(source, *checkpoints):
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    import conversion
    import gguf

    for folder in checkpoints:
        try:
            # It reads configs through transformers, which drops some of the old keys that it then asks for.
            stored = json.loads((folder / "config.json").read_text())
            config = stored | conversion.ModelBase.load_hparams(folder, False)
            if stored["model_type"] == "granitemoehybrid":  # It does not know transformers' new names for the layers.
                config["layer_types"] = stored["layer_types"]
            family = conversion.get_model_class(config["architectures"][0])
            family = getattr(family, "Ministral3Model", family)  # Mistral 3's class hands all work to this one.
            # It knows tokenizers by their hashes, and expects each family's own kind.
            overrides = {
                "model_arch": family.model_arch,
                "set_vocab": family._set_vocab_gpt2,
                "get_vocab_base_pre": lambda *_: "gpt-2",
            }
            if stored["model_type"] in ("bert", "nomic_bert", "roberta", "xlm-roberta", "modernbert"):
                del overrides["set_vocab"]  # Their tiny checkpoints have such a one.
            converter = type(family.__name__, (family,), overrides)
            # It keeps fp8 with a scale per tensor only if it may choose the file's type.
            is_per_tensor = config.get("quantization_config", {}).get("weight_block_size", True) is None
            file_type = gguf.LlamaFileType.GUESSED if is_per_tensor else gguf.LlamaFileType.ALL_F32
            dense = {"sentence_transformers_dense_modules": True} if (folder / "modules.json").exists() else {}
            converter(folder, file_type, folder / "theirs.gguf", hparams=config, **dense).write()
            if any(folder.glob("*processor_config.json")):
                projector = conversion.get_model_class(config["architectures"][0], mmproj=True)
                projector(folder, gguf.LlamaFileType.ALL_F32, folder / "mmproj-theirs.gguf").write()
        except Exception:
            (folder / "failure.txt").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
