"""A tokenizer that needs only the tokenizers library."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from fewbits.runtime.steps import Array
from fewbits.runtime.text.rendering import render


class TokenizerData(NamedTuple):
    """What transformers made of a model's tokenizer files."""

    backend: Array  # the bytes of a tokenizer.json
    splits_special_tokens: bool
    chat_template: str | dict[str, str] | None
    response_template: dict[str, Any] | None
    special_tokens: dict[str, Any]  # by the names that a template uses, such as bos_token
    ids: tuple[int | None, int | None, int | None]  # of the bos, eos and unknown tokens


class PlainTokenizer:
    """Has those methods of transformers' tokenizers that generating text uses, by their names."""

    clean_up_tokenization_spaces = False

    def __init__(self, data: TokenizerData) -> None:
        self.backend_tokenizer = backend = Tokenizer.from_buffer(data.backend.tobytes())
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = data.splits_special_tokens
        self.added_tokens_decoder = backend.get_added_tokens_decoder()
        self.chat_template, self.response_template = data.chat_template, data.response_template
        self.bos_token_id, self.eos_token_id, self.unk_token_id = data.ids
        self._special_tokens = data.special_tokens

    def encode(self, text: str, add_special_tokens: bool = True, verbose: bool = False) -> Any:
        # Only the method for batches lets other threads run meanwhile.
        batch = self.backend_tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        return batch[0].ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False, **_: object) -> Any:
        return self.backend_tokenizer.decode(ids, skip_special_tokens)

    def convert_ids_to_tokens(self, token: int) -> Any:
        return self.backend_tokenizer.id_to_token(token)

    def apply_chat_template(
        self, messages: list[dict[str, Any]], tokenize: bool = False, **variables: Any
    ) -> str:
        assert self.chat_template
        assert not tokenize
        return render(self.chat_template, messages, **self._special_tokens | variables)
