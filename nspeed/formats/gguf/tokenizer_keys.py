"""The metadata keys that conversion writes and the runtime's tokenizer reads."""

# GGUF's standard keys.
TOKENIZER_JSON = "tokenizer.huggingface.json"
CHAT_TEMPLATE = "tokenizer.chat_template"
TOKENS = "tokenizer.ggml.tokens"
BOS_ID = "tokenizer.ggml.bos_token_id"
EOS_ID = "tokenizer.ggml.eos_token_id"
EOT_ID = "tokenizer.ggml.eot_token_id"
EOM_ID = "tokenizer.ggml.eom_token_id"
PAD_ID = "tokenizer.ggml.padding_token_id"
SUPPRESSED_IDS = "tokenizer.ggml.suppress_tokens"

# llama.cpp's description of a tokenizer, from which one is rebuilt for a file that has no tokenizer.json.
MODEL = "tokenizer.ggml.model"
PRE_TOKENIZER = "tokenizer.ggml.pre"
TOKEN_TYPES = "tokenizer.ggml.token_type"
MERGES = "tokenizer.ggml.merges"
SCORES = "tokenizer.ggml.scores"
ADD_BOS = "tokenizer.ggml.add_bos_token"
ADD_EOS = "tokenizer.ggml.add_eos_token"
ADD_SPACE_PREFIX = "tokenizer.ggml.add_space_prefix"
REMOVE_EXTRA_SPACES = "tokenizer.ggml.remove_extra_whitespaces"
CHARACTER_MAP = "tokenizer.ggml.precompiled_charsmap"
NFC = "tokenizer.ggml.normalizer.nfc"
LOWERCASE = "tokenizer.ggml.normalizer.lowercase"
STRIP_ACCENTS = "tokenizer.ggml.normalizer.strip_accents"
TYPE_COUNT = "tokenizer.ggml.token_type_count"  # Of BERT's token types, which tell the texts of a pair apart.
PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"
OLLAMA_EOS_IDS = "tokenizer.ggml.eos_token_ids"

# Ours, for what transformers keeps outside tokenizer.json.
SPECIAL_TOKENS = "nspeed.tokenizer.special_tokens"  # JSON: the name that a template uses -> the token's text
SPLIT_SPECIAL_TOKENS = "nspeed.tokenizer.split_special_tokens"  # A special token's text is encoded as plain text.
CLEAN_UP_SPACES = "nspeed.tokenizer.clean_up_spaces"  # Decoding drops the space before punctuation.
SENTENCEPIECE = "nspeed.tokenizer.sentencepiece"  # Bytes: a SentencePiece model, which then does the encoding
REPLACEMENTS = "nspeed.tokenizer.replacements"  # JSON: pairs of a text and what that model is given in its place
CHAT_ADDS_SPECIAL_TOKENS = "nspeed.tokenizer.chat_adds_special_tokens"  # Unless the template wrote BOS.
CHAT_STARTS_WITH_BOS = "nspeed.tokenizer.chat_starts_with_bos"  # Whether or not the template writes it.
RESPONSE_TEMPLATE = "nspeed.tokenizer.response_template"  # JSON: how to read a reply, in transformers' terms
EOS_IDS = "nspeed.eos_token_ids"
GENERATION_CONFIG = "nspeed.generation_config"  # JSON: the settings in generation_config.json or config.json
