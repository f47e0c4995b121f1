from tests.conftest import llama, model_folder, tokenizer  # noqa: F401
