"""A model folder with a damaged file gives one message, on our own forward pass and on the adapter."""

import pytest
from click.testing import CliRunner

from faithsum_fast.cli import main
from tests.models.test_loading import WEIGHTS, edit_config, save
from tests.support import tiny_model

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"


def cut(path):
    path.write_bytes(path.read_bytes()[:50])


DAMAGE = {
    "cut template": (lambda folder: cut(folder / "chat_template.jinja"), "its chat template is broken"),
    "cut tokenizer": (lambda folder: cut(folder / "tokenizer.json"), "cannot load the model"),
    "pointer": (lambda folder: (folder / WEIGHTS).write_text(POINTER), f"{WEIGHTS} is only a Git LFS pointer"),
    "pickled pointer": (
        lambda folder: (folder / WEIGHTS).rename(folder / "pytorch_model.bin").write_text(POINTER),
        "pytorch_model.bin is only a Git LFS pointer",
    ),
    "text for a number": (lambda folder: edit_config(folder, hidden_size="64"), "hidden_size"),
    "no heads": (lambda folder: edit_config(folder, num_attention_heads=0), "cannot load the model"),
}


@pytest.mark.parametrize("family", ["llama", "gemma"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_one_message_and_exit_2(tmp_path, tokenizer, family, damage):
    spoil, message = DAMAGE[damage]
    spoil(save(tmp_path, tiny_model(family), tokenizer))
    done = CliRunner().invoke(main, ["summarize", "--model", str(tmp_path)], input="Text.", catch_exceptions=False)
    assert done.exit_code == 2 and message in done.stderr and done.stderr.count("Error: cannot load") == 1
