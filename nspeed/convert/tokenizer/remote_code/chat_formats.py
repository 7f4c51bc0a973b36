"""Chat templates for the models whose publishers state the format only in Python."""

import json

_ASK, _ANSWER = "\u95ee\uff1a", "\u7b54\uff1a"


def _only(*roles: str) -> str:
    """A format has no place for other roles, and must not drop their messages in silence."""
    return (
        f"{{% for message in messages if message.role not in {json.dumps(roles)} %}}"
        f"{{{{ raise_exception('the roles are {', '.join(roles)}') }}}}{{% endfor %}}"
    )


def _rounds(first: int, gap: str) -> str:
    """Numbered questions and answers. There is no system role, so such a message goes before them as plain text."""
    return (
        f"{{% set round = namespace(number={first}) %}}"
        "{% for message in messages %}"
        "{% if message.role == 'user' %}"
        f"[Round {{{{ round.number }}}}]{gap}{_ASK}{{{{ message.content }}}}{gap}{_ANSWER}"
        "{% set round.number = round.number + 1 %}"
        f"{{% else %}}{{{{ message.content }}}}{gap}{{% endif %}}"
        "{% endfor %}"
    )


_USUAL_ROLES = _only("system", "user", "assistant")
_GLM_ROLES = _only("system", "user", "assistant", "observation")
_GLM_REPLY = "{% if add_generation_prompt %}<|assistant|>{% endif %}"

# A first question goes in bare.
CHATGLM1 = (
    _USUAL_ROLES
    + "{% if messages | length == 1 %}{{ messages[0].content }}{% else %}"
    + _rounds(0, "{{ '\\n' }}")
    + "{% endif %}[gMASK]<sop>"
)
CHATGLM2 = _USUAL_ROLES + "[gMASK]<sop>" + _rounds(1, "{{ '\\n\\n' }}")
# The publisher encodes the content by itself, so SentencePiece puts a space before it.
CHATGLM3 = (
    _GLM_ROLES + "[gMASK]<sop>{% for message in messages %}<|{{ message.role }}|>{{ message.metadata }}{{ '\\n' }}"
    "{% if message.content %}{{ ' ' + message.content }}{% endif %}{% endfor %}" + _GLM_REPLY
)
# Plain text is the same to both models, so only a chat is refused.
CHATGLM_UNKNOWN = (
    "{{ raise_exception('Nothing in the checkpoint said whether this is ChatGLM 2 or 3, whose chat formats differ. "
    "Set name_or_path to chatglm2 or chatglm3 in its tokenizer_config.json, and convert it again.') }}"
)
GLM4 = (
    _GLM_ROLES + "[gMASK]<sop>{% for message in messages %}<|{{ message.role }}|>{{ message.metadata }}{{ '\\n' }}"
    "{{ message.content }}{% endfor %}" + _GLM_REPLY
)
QWEN = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
YUAN = (
    _USUAL_ROLES + "{% for message in messages %}{{ message.content }}"
    "{% if not loop.last %}{{ '\\n' if message.role == 'system' else '<n>' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<sep>{% endif %}"
)


def baichuan(user: str, assistant: str) -> str:
    """Each turn starts with its marker, and a system message has none."""
    markers = json.dumps({"system": "", "user": user, "assistant": assistant}, ensure_ascii=False)
    return (
        f"{_USUAL_ROLES}{{% set markers = {markers} %}}"
        "{% for message in messages %}{{ markers[message.role] }}{{ message.content }}{% endfor %}"
        "{% if add_generation_prompt %}{{ markers.assistant }}{% endif %}"
    )
