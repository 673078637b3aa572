import sys

import huggingface_hub
import pytest
import transformers

from examples import finetune_gpt2 as demo


def run(monkeypatch, *args):
    monkeypatch.setattr(sys, "argv", ["demo", "--steps", "2", *map(str, args)])
    demo.main()


def test_without_a_network_it_says_so_and_trains_on_the_users_text(monkeypatch, tmp_path, capsys):
    def offline(*_):
        raise huggingface_hub.errors.LocalEntryNotFoundError("no network")

    config = transformers.GPT2Config
    tiny = lambda **given: config(**given | {"n_layer": 1, "n_embd": 16, "n_head": 2})
    monkeypatch.setattr(demo.huggingface_hub, "hf_hub_download", offline)
    monkeypatch.setattr(demo.transformers, "GPT2Config", tiny)
    (text := tmp_path / "notes.txt").write_bytes("\ufeffCafé au lait,\r\nplease.\r\n".encode())
    run(monkeypatch, "--text", text)  # it exits with an error if the losses differ
    printed = capsys.readouterr().out
    assert "No network" in printed and "Training on 23 tokens" in printed
    assert "0 fallbacks" in printed and "plan = {" in printed and "Runners-up" in printed


@pytest.mark.parametrize(
    "content, message", [(None, "Can't read"), (b"", "too little text"), ("Some words".encode("utf-16"), "UTF-8")]
)
def test_a_text_that_cannot_be_used_is_refused(monkeypatch, tmp_path, content, message):
    if content is not None:
        (tmp_path / "notes.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run(monkeypatch, "--text", tmp_path / "notes.txt")
