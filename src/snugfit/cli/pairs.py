"""The flags that `seq2seq` and `transformer` share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from snugfit.cli.flags import one_of

# sacrebleu's other tokenizers download a model, or need one more package.
_TOKENIZERS = ("none", "13a", "intl", "char", "zh")


def path_option(*names: str, help: str, metavar: str = "FILE") -> Any:
    return Option(*names, metavar=metavar, help=help, callback=lambda path: path and path.expanduser())


def unless_dash(path: Path | None) -> Path | None:
    return None if str(path) == "-" else path


Source = Annotated[Path | None, path_option(help="Inputs, one on each line.")]
Target = Annotated[Path | None, path_option(help="The output for each line of --source.")]
ValidSource = Annotated[Path | None, path_option(help="Held-out inputs, which pick the best model.")]
ValidTarget = Annotated[Path | None, path_option(help="Their outputs.")]
Epochs = Annotated[
    int | None, Option(min=1, metavar="N", help="Passes over the data in all, so the same command resumes.")
]
Input = Annotated[
    Path | None,
    path_option("--input", "--decode-from-file", help="One input on each line.  [default: standard input]"),
]
Output = Annotated[
    Path | None,
    path_option("--output", "--decode-to-file", help="One line for each.  [default: standard output]"),
]
Reference = Annotated[Path | None, path_option(help="Score against these lines, by BLEU and ROUGE.")]
Tokenize = Annotated[
    str, Option(help="How BLEU splits words; none is for text that is tokenised.", **one_of(*_TOKENIZERS))
]
