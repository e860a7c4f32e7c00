"""Tokenizers, trained in a moment, whose tokens depend on what stands before and after them."""

import functools
import io
import tempfile
from pathlib import Path

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

from tiny_models import prose

VOCABULARY = 400

_SPECIAL = ["<unk>", "<s>", "</s>"]
_LETTERS = [chr(code) for code in range(32, 127)] + ["\n"]
_CORPUS = [f"<user>: {prose(n)}\n\nWhen did it leave?\n\n\nWhich pier?\n" for n in range(1, 30)]
_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content TRIM }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def _trained(tokenizer, trainer, trim=False, strips=False, **options):
    special = [AddedToken(name, special=True, lstrip=strips, rstrip=strips) for name in _SPECIAL]
    settings = {"vocab_size": VOCABULARY, "special_tokens": special, "show_progress": False}
    tokenizer.train_from_iterator(_CORPUS, trainer(**settings, **options))
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token=special[0],
        bos_token=special[1],
        eos_token=special[2],
        chat_template=_TEMPLATE.replace("TRIM", "| trim" if trim else ""),
    )


def _metaspace(prepend_scheme, **options):
    """SentencePiece as Transformers converts it. "always" puts a space after special tokens too."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=prepend_scheme)
    return _trained(tokenizer, trainers.BpeTrainer, initial_alphabet=_LETTERS, **options)


def _joining():
    """Like Llama 3's and Granite's, in which a full stop and the blank line after it are one."""
    words = Regex(r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+(?!\S)|\s+")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(words, "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    return _trained(tokenizer, trainers.BpeTrainer, trim=True, initial_alphabet=alphabet)


def _unigram():
    """Its vocabulary lists the special tokens as words, so plain text can give them."""
    words = [*_SPECIAL, "▁", "▁Boat", "▁left", "▁pier", *_LETTERS[1:]]
    tokenizer = Tokenizer(models.Unigram([(word, -1.0) for word in words], unk_id=0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=_TEMPLATE.replace("TRIM", ""),
    )


def _sentencepiece():
    """The library itself, behind Transformers' Python tokenizer."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*_CORPUS, *_LETTERS]),
        character_coverage=1.0,
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCABULARY,
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.model").write_bytes(model.getvalue())
        return SentencePieceBackend(
            vocab_file=f"{folder}/tokenizer.model",
            unk_token="<unk>",
            bos_token="<s>",
            eos_token="</s>",
            chat_template=_TEMPLATE.replace("TRIM", ""),
        )


_MAKERS = {
    "space first": lambda: _metaspace("first"),
    "space always": lambda: _metaspace("always"),
    "stripping": lambda: _metaspace("always", strips=True),
    "joining": _joining,
    "unigram": _unigram,
    "sentencepiece": _sentencepiece,
}
KINDS = list(_MAKERS)


@functools.cache
def tiny_tokenizer(kind):
    return _MAKERS[kind]()
