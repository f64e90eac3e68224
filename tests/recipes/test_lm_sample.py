import re
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from snugfit.terminal import printable


@pytest.fixture
def sample(cli):
    def sample(*flags, source=cli.model):
        result = cli.run("lm", "sample", source, "--length", 12, "--device", "cpu", *flags)
        assert result.status == 0, result.err
        return re.split(r"=+ SAMPLE \d+ =+\n", result.out)[1:]

    return sample


def test_a_seed_repeats_and_counts_need_not_divide(sample):
    first = sample("--seed", 1, "--nsamples", 3, "--batch_size", 2)
    assert len(set(first)) == 3
    assert first == sample("--seed", 1, "--nsamples", 3, "--batch_size", 2)
    assert sample() != sample()


def test_each_way_to_ask_for_the_likeliest_token_gives_it(cli, sample):
    cli.train("--steps 10 --learning_rate 1e-2")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained("run/model"),
        AutoTokenizer.from_pretrained("run/model"),
    )
    ids = tokenizer("the king", return_tensors="pt").input_ids
    for _ in range(12):
        ids = ids.new_tensor([[*ids[0], model(ids).logits[0, -1].argmax()]])
    expected = [printable(tokenizer.decode(ids[0])) + "\n"]
    for flags in (["--temperature", 0], ["--top_k", 1], ["--top_k", 200, "--top_p", 1e-6]):
        assert sample("--prompt", "the king", *flags, source="run") == expected


def test_top_p_overrides_top_k(sample):
    assert sample("--seed", 0, "--top_k", 1, "--top_p", 1) == sample("--seed", 0)


def test_the_models_published_sampling_settings_are_not_applied(cli, sample):
    shutil.copytree(cli.model, "opinionated")
    GenerationConfig(do_sample=True, temperature=0.1, suppress_tokens=list(range(200))).save_pretrained(
        "opinionated"
    )
    assert sample("--seed", 0, source="opinionated") == sample("--seed", 0)


def test_a_run_that_crashed_before_its_export_gives_its_checkpoint(cli, sample):
    cli.train("--steps 10 --learning_rate 1e-2")
    Path("run/model").rename("exported")
    assert sample("--seed", 0, source="run") == sample("--seed", 0, source="exported") != sample("--seed", 0)


def test_a_length_past_the_context_is_refused(cli):
    cli.run("lm", "sample", cli.model, "--length", 64).assert_refused("--length 64", "64 tokens")
