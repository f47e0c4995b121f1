import random

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from faithsum_fast import FaithsumError
from faithsum_fast.text.chat import ChatEncoder
from faithsum_fast.text.endings import paper_clean_up, whole_sentences
from faithsum_fast.text.sentences import Document
from tests.support import ARTICLES

FRAGMENTS = [
    "Dr. Lee left.",
    "It rained!",
    " ",
    "  ",
    "\r\n",
    "\n\n",
    "\u2028",
    "😀",
    "{doc}",
    "<|im_end|>",
    "<|im_start|>",
    "雨。",
    "a",
    "1. ",
    '"',
    "\t",
]


def random_text(seed):
    rng = random.Random(seed)
    return "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 25)))


def test_sentences():
    text = ' Gov. Lee met Sgt. Ray at 5 p.m. on Friday.  "It is over," he said.'
    text += "\r\n\r\nA title\nThey left the U.S. The end."
    assert Document.split(text).sentences == [
        "Gov. Lee met Sgt. Ray at 5 p.m. on Friday.",
        '"It is over," he said.',
        "A title",
        "They left the U.S.",
        "The end.",
    ]


@pytest.mark.parametrize(
    "sentences",
    [
        ["1. It fell.", " It broke.", "\n2. Many died.", " 3. All fled."],
        ["**1.** It fell.", "\n## 2.3. Scope", "\niv. It broke.", "\n- 10. It sank."],
        ["He came in 1.", " It fell.", "\n\n2.", "\n\nIt broke."],
    ],
)
def test_a_list_number_stays_with_its_item(sentences):
    assert Document.split("".join(sentences)).sentences == [each.strip() for each in sentences]


@pytest.mark.parametrize("seed", range(40))
def test_sentences_cover_everything_but_white_space(seed):
    document = Document.split(random_text(seed))
    assert all(sentence == sentence.strip() for sentence in document.sentences)
    assert all(len(each.splitlines()) == 1 for each in Document.split(document.text, by_line=True).sentences)
    tidied = document.tidied(by_line=False)
    assert [each.split() for each in tidied.sentences] == [each.split() for each in document.sentences]
    assert not "".join(map(document.separator, range(len(document.spans)))).strip()
    assert document.keeping([True] * len(document.spans)) == document.text.strip()


@pytest.mark.parametrize("space", ["\u00a0", "\u2009", "\u202f", "\u3000"])
def test_any_kind_of_space_splits_alike(space):
    assert Document.split(ARTICLES[0].replace(" ", space)).spans == Document.split(ARTICLES[0]).spans


def test_ablating_and_masking():
    document = Document.split("\nOne. Two.\n\nOne. Four.\n")
    assert document.keeping([False, True, True, False]) == "Two.\n\nOne."
    assert document.keeping([False] * 4) == ""
    assert document.masking(["One.", "A paraphrase."]) == "\n[MASK] Two.\n\n[MASK] Four."


@pytest.mark.parametrize("seed", range(40))
def test_a_users_text_stays_text_and_sentences_find_their_tokens(tokenizer, seed):
    text, encoder = random_text(seed), ChatEncoder(tokenizer)
    prompt = encoder.encode(text)
    assert [token for token in prompt.ids if token < 3] == [1, 2, 1]
    assert tokenizer.decode(prompt.ids) == f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
    assert prompt.ids[1 : prompt.ids.index(2)] == tokenizer(f"user\n{text}", split_special_tokens=True).input_ids
    assert min(encoder.encode_reply(text).ids) >= 3
    document = Document.split(text)
    for sentence, (start, end) in zip(document.sentences, prompt.token_ranges(document.spans), strict=True):
        assert sentence in tokenizer.decode(prompt.ids[start:end])
        assert sentence not in tokenizer.decode(prompt.ids[start : end - 1])


@pytest.fixture
def sentencepiece_like():
    """Marks spaces as Mistral's tokenizer does, trims the message as Llama 3's template does, and has a <think>."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    backend.train_from_iterator([*ARTICLES[:2], "[</>]"], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_tokens(["<think>"])
    template = "<s>[INST] {{ messages[0].content | trim }} [/INST]"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=template
    )


def test_other_tokenizers_and_templates(sentencepiece_like):
    tokenizer, message = sentencepiece_like, "  The shuttle 😀 left. It came back.\n"
    prompt = ChatEncoder(tokenizer).encode(message)
    assert prompt.ids == tokenizer(prompt.text, add_special_tokens=False).input_ids
    ((start, end),) = prompt.token_ranges([Document.split(message).spans[1]])
    assert "".join(tokenizer.convert_ids_to_tokens(prompt.ids[start:end])) == "▁It▁came▁back."

    ids = ChatEncoder(tokenizer).encode("The </s> and <think> tags.").ids
    assert "".join(tokenizer.convert_ids_to_tokens(ids)).endswith("The▁</s>▁and▁<think>▁tags.▁[/INST]")
    assert not {2, tokenizer.convert_tokens_to_ids("<think>")} & set(ids) and ids.count(1) == 1

    tokenizer.chat_template = None
    assert ChatEncoder(tokenizer).encode("The end.").ids == tokenizer("The end.").input_ids


def test_truncation_left_on_the_tokenizer_cuts_nothing(sentencepiece_like):
    sentencepiece_like("Some text", truncation=True, max_length=3)
    assert len(ChatEncoder(sentencepiece_like).encode(ARTICLES[0]).ids) > 1000


def test_a_lone_surrogate_is_named(tokenizer):
    with pytest.raises(FaithsumError, match="ud83d"):
        ChatEncoder(tokenizer).encode("Half an emoji \ud83d.")


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("It fell. Many were", "It fell."),
        ('It fell. "Many died."', 'It fell. "Many died."'),
        ("It fell. They asked Dr.", "It fell."),
        ("1. It fell.\n2. It broke.\n3.", "1. It fell.\n2. It broke."),
        ("It fell.\nKey points:\n- many", "It fell."),
        ("It cost 3.5 million and", ""),
        ("下雨了。很多人", "下雨了。"),
    ],
)
def test_whole_sentences(text, kept):
    assert whole_sentences(text) == kept


def test_the_papers_clean_up():
    text = "Here it is:\n\nIt fell. Many died!\nAnd then"
    kept = {style: [text[slice(*span)] for span in paper_clean_up(text, style)] for style in ("xsum", "cnndm", "ccsum")}
    assert kept == {
        "xsum": ["Here it is:"],
        "cnndm": ["It fell.", "Many died!"],
        "ccsum": ["It fell. Many died!\nAnd then"],
    }
    assert paper_clean_up("", "xsum") == []
