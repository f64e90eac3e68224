import pytest


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    from tests.recipes.conversations import save_chat_model

    return save_chat_model(tmp_path_factory.mktemp("chat-model"))


@pytest.fixture
def chat(cli, chat_model):
    """The commands, which train the chat model on all of `chat.jsonl` in each step unless told otherwise."""
    from tests.recipes.conversations import PAIRS, PLAIN, records, write_jsonl

    write_jsonl("chat.jsonl", records())
    cli.model = chat_model
    cli.usual_flags = f"--dataset chat.jsonl --batch_size {len(PAIRS)} --budget none {PLAIN}"
    return cli
