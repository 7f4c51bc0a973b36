"""One module for each family, named after its `model_type`. nspeed.convert.families finds them here.

A module has these names, and docs/adding-a-model.md has an example.

- `mapping(config)` returns a `TensorMap`: the GGUF keys, and where in the checkpoint each GGUF tensor comes from.
- `ALIASES`, if any, are the other model types that the mapping reads.
- `ARCHITECTURE` is llama.cpp's name for it. A family that wraps any text model has none.
- `OTHER_ARCHITECTURES`, if any, are further names of llama.cpp's that `build` serves.
- `build(g, hparams, weights)` writes the forward pass from GGUF keys and tensor names alone, and returns the logits.
  One module of each architecture has it. Another may too, if its `claims(hparams)` tells which files need it.
- `build_states(g, hparams, weights)` returns the last hidden states, for an embedder or a reranker. An encoder has it
  in place of `build`. `ENCODER_ARCHITECTURE` names the bidirectional form of a family that has both.
- `map_classifier(tensor_map, config)` declares a reranker's head, and `build_score(g, states, hparams, weights)` runs
  it. Only a family with that mapping is pooled.
- `build_towers(g, hparams, weights)` writes the image and audio encoders, and ends each with `g.tower`. Files name it
  by `TOWERS`, which therefore never changes.
- `PROJECTORS` maps the types of llama.cpp's mmproj files that have these towers to the architectures that they fit.
  `from_mmproj(mmproj)` then puts such a file in our terms, and returns its image settings. The mapping of such a
  family leaves the towers out if the config has no `vision_config`.
- `build_variants(decoder, hparams, weights)` may give the entries that run prompts with media in the decoder's place.
- `READS_PER_LAYER_CONFIG` is true if the mapping follows a config's `per_layer_config`, which is refused otherwise.
- `TEXT_ONLY_CAUSAL_CLASS` is true if transformers' causal class for the family leaves out the towers.
"""
