"""Writes the figures in `benchmarks/figures/` into the README and the pages of `docs/benchmarks/`.

    python benchmarks/fill_tables.py

Each table replaces the text between `<!-- figures: NAME -->` and `<!-- end -->`. The rows of `race` are
those that `snugfit bench --json` prints.
"""

import json
import re
from operator import itemgetter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = {  # each with its files of figures
    "README.md": "performance.json offload.json duel.json",
    "docs/benchmarks/duel.md": "duel.json",
    "docs/benchmarks/fine-tuning.md": "fine_tuning.json",
    "docs/benchmarks/gpu.md": "gpu.json",
    "docs/benchmarks/long-context.md": "long_context.json",
    "docs/benchmarks/offload.md": "offload.json",
    "docs/benchmarks/performance.md": "performance.json",
    "docs/benchmarks/planning.md": "planning.json",
    "docs/benchmarks/results.md": "results.json",
    "docs/benchmarks/slices.md": "slices.json",
    "docs/benchmarks/unedited.md": "unedited.json",
}
MARKED = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
BY_HAND = ("checkpoint", "chunked", "checkpoint+chunked", "gradcache")
HEADLINE = {
    "llama": "12-layer Llama, 2,048 tokens",
    "gpt2": "GPT-2, 1,024 tokens",
    "words": "LSTM word model, 8,000 tokens",
}
DUELLED = {
    "gpt2": "GPT-2",
    "vit": "ViT",
    "resnet": "ResNet-50",
    "densenet264": "DenseNet-264",
    "small-llama": "A Llama of tiny operators",
}
OFFLOADED = {
    "gpt2": "GPT-2 124M, all weights",
    "gpt2-xl": "GPT-2 1.5B, all weights",
    "llama-7b": "Llama 7B in bf16, LoRA",
}
CHAT_RUN = {
    "Flags": "`{flags}`",
    "Held-out loss before": "{loss_before:.2f}",
    "After": "{loss_after:.2f}",
    "Peak": "{peak_mib:,}",
    "Process": "{process_mib:,}",
    "Libraries": "{libraries_mib}",
    "Checkpoint": "{checkpoint_mib:,}",
    "Step, s": "{step_seconds}",
}
# The tables that show every row of their list: each column's heading, and the format of its cells.
TRANSLATION_RACE = {
    "Tool": "{tool}",
    "To BLEU 30, s": "{to_goal:.0f}",
    "All steps, s": "{training:.0f}",
    "Last BLEU on test2016": "{bleu:.1f}",
    "Sentences a second, of 1,000": "{small:.0f}",
    "Of 5,000": "{large:.0f}",
}
AGAINST_GENSIM = {
    "Objective": "`{objective}`",
    "Dimensions": "{size}",
    "Seconds": "{seconds[0]:.1f}, {seconds[1]:.1f}",
    "Times as fast": "{ratio[0]:.1f}",
}
COLUMNS = {
    "gpu_race": {
        "Tokens": "{tokens:,}",
        "Method": "{method}",
        "Limit, MiB": "{limit_mib}",
        "Peak": "{peak_mib}",
        "Step, ms": "{ms}",
        "Against plain": "{against_plain}",
        "Fast lane": "{fast_lane}",
    },
    "plans": {
        "Workload": "{workload}",
        "Limit, MiB": "{limit_mib:,}",
        "Peak by plan": "{peak_mib:,}",
        "Online, ms": "{online_ms:,}",
        "By plan": "{planned_ms:,}",
        "Least possible": "{least_ms:,}",
    },
    "bookkeeping": {
        "Block": "{block}",
        "24 layers": "{microseconds_at_24_layers}",
        "240 layers": "{microseconds_at_240_layers}",
    },
    "estimates": {
        "Workload": "{workload}",
        "Plain peak, MiB": "{plain_mib:,}",
        "Measured": "{measured_plain_mib:,}",
        "Floor": "{floor_mib:,}",
        "Measured under it": "{measured_floor_mib:,}",
        "Seconds": "{seconds}",
    },
    "graphs": {
        "Graph": "{graph}",
        "Nodes": "{nodes:,}",
        **{f"{share}%": f"{{extra_at_{share}:.2f}} ({{published_at_{share}}})" for share in (90, 80, 70)},
        "Slowest, seconds": "{seconds}",
    },
    "lengths": {
        "Method": "{method}",
        "Longest by estimate": "{estimated_tokens:,}",
        "Real step, tokens": "{tokens:,}",
        "Its peak, MiB": "{peak_mib:,}",
    },
    "long_step": {
        "Tokens": "{tokens:,}",
        "Peak by hand, MiB": "{limit_mib}",
        "snugfit's peak": "{peak_mib}",
        "Time against by hand": "{ratio} ({ratios[0]}-{ratios[2]})",
    },
    "mask_floors": {
        "Batch": "{batch}",
        "Plain peak, MiB": "{plain_mib:,}",
        "Floor at 8,192 tokens": "{floor_mib}",
        "At 16,384": "{floor_at_twice_the_length_mib}",
    },
    "no_floor": {
        "Job": "`{job}`",
        "Limit": "{limit_mib:,}",
        "Process": "{process_mib:,}",
        "Moved": "{moved_mib:,}",
        "Written": "{written_mib:,}",
        "Step, s": "{seconds:.1f}",
        "Arithmetic, s": "{arithmetic_seconds:.1f}",
        "Transfers, s": "{transfer_seconds:.1f}",
        "Against the bound": "{against_bound:.2f}",
    },
    "by_hand": {
        "Step": "`{step}`",
        "Plain peak": "{plain_mib:,.0f}",
        "By hand": "{by_hand_mib}",
        "snugfit's limit": "{limit_mib}",
        "Its peak": "{peak_mib}",
        "By hand, s": "{seconds_by_hand:.3f}",
        "snugfit against it": "{ratio:.2f}",
    },
    "chat_against_trl": {
        "Job": "{job}",
        "Tool": "{tool}",
        "Seconds": "{seconds}",
        "Speed against TRL's best": "{speed}",
        "Process": "{process_mib:,}",
        "Arithmetic, s": "{arithmetic_seconds}",
    },
    "chat_defaults": {
        "Data": "{data}",
        "Trained": "{tuning}",
        "Loss before": "{before:.3f}",
        "Defaults for records": "{of_records:.3f} in {seconds} s",
        "Defaults for text": "{of_text:.3f} in {seconds_of_text} s",
    },
    "chat_preparation": {
        "Records": "{records}",
        "`--seq-len`": "{length:,}",
        "First, s": "{first}",
        "At a resume, s": "{again}",
    },
    "chat_experts": {
        "Layers": "{layers}",
        "Billions of weights": "{billions}",
        "Budget": "{budget}",
        "Peak": "{peak_mib:,}",
        "Process": "{process_mib:,}",
        "Step, s": "{step_seconds}",
        "Moved in a step": "{moved_mib:,}",
        "Command, s": "{seconds}",
    },
    "chat_budgets": CHAT_RUN,
    "chat_largest": CHAT_RUN,
    "chat_floors": {"Flags": "`{flags}`", "Floor, GiB": "{gib}", "With `--offload`": "{offload_gib}"},
    "room_to_spare": {
        "Workload": "`{workload}`",
        "Plain, s": "{seconds:.2f}",
        "snugfit against it": "{ratio:.2f} ({lowest:.2f}-{highest:.2f})",
    },
    "stacks": {
        "Stack": "`{stack}`",
        "By hand, s": "{seconds_by_hand:.3f}",
        "snugfit against it": "{ratio:.2f} ({ratio_range[0]:.2f}-{ratio_range[1]:.2f})",
        "First step": "{first_step_ratio:.1f}",
        "A new length": "{new_shape_ratio:.1f}",
    },
    "compiled_blocks": {"Limit, MiB": "{limit_mib}", "Eager": "{eager}", "Compiled blocks": "{compiled}"},
    "problems": {"Problem": "{problem}", "Result": "{result}"},
    "translation": {
        "Model": "{model}",
        "Data": "{data}",
        "Score": "{score}",
        "Minutes": "{minutes}",
        "Cores": "{cores}",
    },
    "rnn_race": TRANSLATION_RACE,
    "transformer_race": TRANSLATION_RACE,
    "t5_race": {
        "Tool": "{tool}",
        "100 sentences": "{small:.1f}",
        "1,000": "{large:.1f}",
        "BLEU": "{bleu:.1f}",
    },
    "against_gensim": AGAINST_GENSIM
    | {
        "Seeds": "{seeds}",
        "WordSim-353": "{scores[0][0]:.3f}, {scores[0][1]:.3f}",
        "SimLex-999": "{scores[1][0]:.3f}, {scores[1][1]:.3f}",
        "Analogies, %": "{scores[2][0]:.1f}, {scores[2][1]:.1f}",
    },
    "many_words": AGAINST_GENSIM,
    "ranking": {"Steps by": "{way}", "Windows a second": "{rate:,.0f}", "Whole command, s": "{seconds:.1f}"},
    "embedding_memory": {
        "Copies of the text": "{copies}",
        "`ranking`": "{ranking}",
        "`skipgram`": "{skipgram}",
    },
    "growth": {
        "Job": "{job}",
        "Size": "{size}",
        "Seconds": "{small:.2f}",
        "At ten times that": "{large:.2f}",
    },
}


def table(header, rows):
    head, *body = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([head, "|---" * len(header) + "|", *body])


def mib(size):
    return f"{size / 2**20:,.0f}"


def leanest(rows, *methods):
    return min((row for row in rows if row["method"] in methods), key=itemgetter("peak_bytes"), default=None)


def snugfit_row(rows):
    """snugfit in the room of the leanest method by hand, or at its lowest limit if it did not meet that."""
    room = leanest(rows, *BY_HAND)["peak_bytes"]
    ours = sorted((row for row in rows if row["method"] == "snugfit"), key=itemgetter("limit_bytes"))
    return next((row for row in reversed(ours) if row["limit_bytes"] <= room), ours[0])


def by_workload(figures):
    workloads = {}
    for row in figures["race"]:
        workloads.setdefault(row["workload"], []).append(row)
    return workloads


def race(figures):
    lines = []
    for name, rows in by_workload(figures).items():
        plain = leanest(rows, "plain")
        title = f"**{name}**: {mib(plain['peak_bytes'])}, {plain['seconds']:.1f} s"
        for row in filter(None, (leanest(rows, *BY_HAND), leanest(rows, "compile"), snugfit_row(rows))):
            time = "{:.2f} ({:.2f}-{:.2f})".format(row["ratio"], *row["ratio_range"])
            lines.append([title, row["method"], mib(row["peak_bytes"]), mib(row["process_peak_bytes"]), time])
            title = ""
    return table(["Workload: plain peak, time", "Method", "Peak", "Process", "Time against plain"], lines)


def headline(figures):
    lines = []
    for name, title in HEADLINE.items():
        rows = by_workload(figures)[name]
        raced = leanest(rows, "checkpoint"), snugfit_row(rows)
        cells = [f"{mib(row['peak_bytes'])} MiB, {row['ratio']:.2f}\N{MULTIPLICATION SIGN}" for row in raced]
        lines.append([title, f"{mib(leanest(rows, 'plain')['peak_bytes'])} MiB", *cells])
    return table(["Workload", "Plain PyTorch", "Per-block checkpointing", "snugfit"], lines)


def offload(figures):
    header = ["Job", "Limit", "Process", "Moved", "Written", "From disk", "Step, s", "Arithmetic, s"]
    sizes = "limit_mib", "process_mib", "moved_mib", "written_mib", "read_from_disk_mib"
    lines = [
        [
            f"{OFFLOADED[job['job']]}, {job['tokens']:,} tokens",
            *(f"{job[size]:,.0f}" for size in sizes),
            *(f"{each:.1f}" for each in (job["seconds"], job["plain"]["seconds"], job["transfer_seconds"])),
            *(f"{job[ratio]:.2f}" for ratio in ("against_plain", "against_bound")),
        ]
        for job in figures["jobs"]
    ]
    return table([*header, "Transfers, s", "Against plain", "Against the bound"], lines)


def offload_headline(figures):
    lines = [
        [
            f"{OFFLOADED[job['job']]}, {job['tokens']:,} tokens",
            *(f"{job[size]:,.0f} MiB" for size in ("limit_mib", "process_mib")),
            f"{job['against_plain']:.2f}\N{MULTIPLICATION SIGN}",
        ]
        for job in figures["jobs"]
    ]
    return table(
        ["Training with AdamW", "Limit", "Process, above its libraries", "Time against plain"], lines
    )


def duel(figures):
    lines = []
    for theirs, ours in figures["duels"]:
        lengths = f", {ours['min_seq_len']} to {ours['seq_len']} tokens" if ours["min_seq_len"] else ""
        lines.append(
            [
                f"`{ours['workload']}`{lengths}",
                ours["equal"],
                ", ".join(f"{row['peak_bytes'] / 2**20:,.1f}" for row in (theirs, ours)),
                f"{mib(theirs['process_peak_bytes'])}, {mib(ours['process_peak_bytes'])}",
                f"{theirs['seconds']:.2f}",
                "{:.2f} ({:.2f}-{:.2f})".format(ours["ratio"], *ours["ratio_range"]),
            ]
        )
    header = ["Workload", "Equal", "Peaks, MiB", "Processes, MiB", "Checkpointing, s", "snugfit against it"]
    return table(header, lines)


def duel_headline(figures):
    rows = {ours["workload"]: ours for _, ours in reversed(figures["duels"]) if ours["equal"] == "peak"}
    cells = [f"{rows[name]['ratio']:.2f}\N{MULTIPLICATION SIGN}" for name in DUELLED]
    return table(list(DUELLED.values()), [cells])


def unedited(figures):
    lines = []
    for name, runs in figures["programs"].items():
        plain, quarter, loose = (runs[way] for way in ("plain", "quarter", "loose"))
        sizes = plain["peak"], quarter["limit"], quarter["peak"]
        ratios = (f"{each['seconds'] / plain['seconds']:.2f}" for each in (quarter, loose))
        processes = f"{mib(plain['process'])}, {mib(quarter['process'])}"
        sizes = (f"{size / 2**20:,.1f}" for size in sizes)
        lines.append([f"`{name}`", *sizes, processes, f"{plain['seconds']:.1f}", *ratios])
    header = ["Program", "Plain peak", "Limit", "Peak", "Processes", "Plain, s", "At the limit", "With room"]
    return table(header, lines)


def unedited_losses(figures):
    def cell(run, key="difference"):
        return "" if run is None else f"{run[key]:.2g}" if run[key] else "equal"

    lines = [
        [
            f"`{name}`",
            cell(runs["loose"]),
            cell(runs["quarter"], "first_difference"),
            *(cell(runs.get(way)) for way in ("quarter", "one_thread", "exact")),
        ]
        for name, runs in figures["programs"].items()
    ]
    header = [
        "Program",
        "With room",
        "At the limit, first",
        "At the limit",
        "Plain, on one thread",
        "`--exact`",
    ]
    return table(header, lines)


def unedited_sources(figures):
    lines = [
        [f"`{name}`", runs["repository"], f"`{runs['script']}`", runs["commit"][:10]]
        for name, runs in figures["programs"].items()
    ]
    return table(["Program", "Repository", "Script", "Commit"], lines)


def machine(figures):
    return "Measured on {processor}, with PyTorch {torch}, as of commit {commit}.".format(**figures)


def section(name, figures):
    if name not in COLUMNS:
        makers = machine, race, headline, offload, offload_headline, duel, duel_headline
        makers += unedited, unedited_losses, unedited_sources
        return {each.__name__: each for each in makers}[name](figures)
    rows = ({key: "" if value is None else value for key, value in row.items()} for row in figures[name])
    return table(COLUMNS[name], ([cell.format(**row) for cell in COLUMNS[name].values()] for row in rows))


def filled(page):
    """The page's text, with each marked section as its figures give it."""
    figures = {}
    for name in PAGES[page].split():
        figures |= json.loads((ROOT / "benchmarks/figures" / name).read_text(encoding="utf-8"))
    text = (ROOT / page).read_text(encoding="utf-8")
    return MARKED.sub(lambda found: f"{found[1]}\n{section(found[2], figures)}\n\n{found[3]}", text)


if __name__ == "__main__":
    for page in PAGES:
        (ROOT / page).write_text(filled(page), encoding="utf-8")
