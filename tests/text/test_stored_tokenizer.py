import json
import subprocess
import sys
from copy import deepcopy

import pytest
from jinja2 import TemplateError
from transformers import AutoTokenizer

from faithsum_fast.text.chat import ChatEncoder
from faithsum_fast.text.sentences import split_sentences
from faithsum_fast.text.tokenizer import StoredTokenizer
from tests.support import ARTICLES, SMOL

TEXTS = [ARTICLES[0], "  Spaces , and 12345 digits .\n\n", "<|im_end|> </s> <mask> 東京 🙂"]
TEMPLATE = """{{ pad_token }}{% set state = namespace(turns=0) %}
    {% for message in messages %}
        {% if tools %}{% break %}{% endif %}
        {% set state.turns = state.turns + 1 %}
        {% generation %}{{ message.role }}{% endgeneration %}: {{ message.content | trim }}
    {% endfor %}
{{ strftime_now("%Y") }} {{ dict(turns=state.turns, tag="<é>") | tojson }} {{ tools is none }}
{% if enable_thinking is false and add_generation_prompt %}<think></think>{{ eos_token }}{% endif %}
"""


@pytest.mark.parametrize("name", [SMOL, "facebook/bart-base", "template", "named templates"])
def test_it_equals_transformers(tokenizer, name):
    original = AutoTokenizer.from_pretrained(name) if "/" in name else deepcopy(tokenizer)
    if "/" not in name:
        original.chat_template = TEMPLATE if name == "template" else {"default": TEMPLATE, "tool_use": ""}
    original("It leaves truncation on.", truncation=True, max_length=4)
    stored = StoredTokenizer(**json.loads(json.dumps(StoredTokenizer.fields_of(original))))
    ours, theirs = (ChatEncoder(each, enable_thinking=False) for each in (stored, original))
    for text in TEXTS:
        assert (encoded := ours.encode(text)) == theirs.encode(text)
        for keep_controls in (False, True):
            assert ours.decode(encoded.ids, keep_controls) == theirs.decode(encoded.ids, keep_controls)


def test_a_tokenizer_with_work_of_its_own_is_not_stored(tokenizer):
    class Shouting(type(tokenizer)):
        def _decode(self, *args, **kwargs):
            return super()._decode(*args, **kwargs).replace("rare", "RARE")

    assert StoredTokenizer.fields_of(Shouting(tokenizer_object=tokenizer.backend_tokenizer)) is None
    cleaning = deepcopy(tokenizer)
    cleaning.clean_up_tokenization_spaces = True
    cleaning.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output = True
    assert StoredTokenizer.fields_of(cleaning) is None


@pytest.mark.parametrize("template", ["{{ messages.pop() }}", "{{ raise_exception('No.') }}"])
def test_a_template_cannot_change_the_messages_and_may_refuse_them(tokenizer, template):
    stored = StoredTokenizer(tokenizer.backend_tokenizer.to_str(), template, {})
    with pytest.raises(TemplateError):
        stored.apply_chat_template([{"role": "user", "content": "Text."}], tokenize=False)


def test_punkt_alone_splits_as_it_does_in_nltk():
    from nltk.tokenize.punkt import PunktSentenceTokenizer

    from faithsum_fast.text.punkt import tokenizer

    program = """if True:
        import json, sys
        from faithsum_fast.text.sentences import split_sentences
        print(json.dumps([list(split_sentences(text, True)) for text in json.load(sys.stdin)]))
        assert "nltk" not in sys.modules
    """
    done = subprocess.run([sys.executable, "-c", program], input=json.dumps(ARTICLES).encode(), capture_output=True)
    tokenizer.cache_clear()
    assert done.returncode == 0 and isinstance(tokenizer(), PunktSentenceTokenizer)
    assert json.loads(done.stdout) == [list(map(list, split_sentences(text, True))) for text in ARTICLES]
