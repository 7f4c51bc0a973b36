"""The most that a model file may hold or ask for. They bound the time and memory that a hostile file can cost.

docs/file-format.md lists them. A limit may rise but never fall, since a file must open in every later release.
"""

# The header. Gemma 3's has 262,144 tokens and twice as many merges, and DeepSeek V3's about 1,000 tensors.
MAX_HEADER_BYTES = 1 << 27
MAX_KEYS = 1 << 12
MAX_KEY_BYTES = 65535
MAX_TEXT_BYTES = 1 << 26  # Decoded, it can take four times as much.
MAX_ARRAY_BYTES = 1 << 24
MAX_LISTED_TEXTS = 1 << 22
MAX_TENSORS = 1 << 14
MAX_NAME_BYTES = 63
MAX_DIMENSIONS = 4
MAX_AXIS = (1 << 31) - 1
MAX_TENSOR_BYTES = 1 << 48
MAX_ALIGNMENT = 1 << 24
MAX_PARTS = 1 << 10

# The JSON of the graph, and that of the weights' formats.
MAX_JSON_LENGTH = 1 << 24
MAX_JSON_MARKS = 1 << 21
MAX_JSON_DEPTH = 16

# The keys that a graph is built from. A build loops over these before any tensor can contradict them.
MAX_BLOCKS = 1 << 12
MAX_STATED_HEADS = 1024
MAX_STATED_HEAD_DIM = 1 << 16
MAX_WORD_LENGTH = 1000

# The graph. The largest is that of llama.cpp's early DeepSeek files, which slices each head out: about 33,000 nodes.
MAX_CONTEXT = (1 << 31) - 1
MAX_ENTRIES = 64
MAX_NODES = 1 << 17
MAX_WIDTH = 1 << 22
MAX_ROWS = 1 << 24
MAX_HEADS = 1 << 12
MAX_HEAD_DIM = 1024
MAX_EXPERTS = 1 << 12
MAX_USED_EXPERTS = 256
MAX_TAPS = 64
MAX_STATE_SIZE = 1024
MAX_BLANKS = 16

# A few nodes can ask for any amount of memory, so their sums have limits too. Llama 3.1 405B computes 46 million.
MAX_NUMBERS_PER_TOKEN = 1 << 29
MAX_COPIED_NUMBERS = 1 << 26
# A small file gets less: this many of each, and one more for each of its weights.
FREE_NUMBERS = 1 << 20
