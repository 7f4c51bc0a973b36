"""Finds out beforehand whether a model can be calibrated, so that the method auto can round it plainly if not."""

from nspeed import ir
from nspeed.errors import InputError, ModelFileError, OptionError
from nspeed.quantize.calibration.graph import reads_text
from nspeed.quantize.calibration.input_groups import has_known_inputs
from nspeed.quantize.calibration.session import FloatModel
from nspeed.runtime.attention_mask import attention_mask_of


def find_obstacle(model: FloatModel) -> str | None:
    """Why text cannot be run through the model, as a clause."""
    if model.graph.pooled:
        return "nspeed does not calibrate embedders and rerankers"
    if not reads_text(model.graph):
        return "this model does not read text"
    nodes = model.graph.decoder.nodes if model.graph.decoder else ()
    try:
        graph = model.calibration_graph
    except OptionError:
        op = next(node.op for node in nodes if node.definition.state is ir.State.CROSS_KV_CACHE)
        return f"calibration cannot run this model's op {op}"
    for group in model.input_groups(model.roles):
        if not has_known_inputs(node := graph.nodes[group.at], group.use):
            return f"calibration cannot run this model's op {node.op}"
    try:
        windows = model.held_out
    except (InputError, ModelFileError):
        return "this model has no tokenizer that nspeed can use"
    if not windows or max(map(max, windows)) >= graph.vocab_size:
        return "this model's tokenizer cannot spell a text for it"
    try:
        if mask := attention_mask_of(nodes):
            mask.prefix_length(windows[0])
    except InputError:
        return "this model's tokenizer does not add the special tokens that it needs"
    return None
