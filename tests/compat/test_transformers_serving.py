import transformers
from tiny import byte_tokenizer

from fewbits.inference.tool_calls import ToolParser


def test_cli_serving_get_response_template_knows_qwens_calls():
    tokenizer = byte_tokenizer()
    parser = ToolParser(tokenizer, transformers.Qwen2Config(), [])
    texts = "<|im_start|>assistant\n", '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
    assert parser.parse(*tokenizer(texts).input_ids) == (None, [("f", '{"a": 1}')])
