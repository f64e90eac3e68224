"""The compiled loop of skip-gram and CBOW with negative sampling (Mikolov et al., 2013).

Threads update the tables without locks, as in word2vec. One set of negatives serves a whole window, as in Ji
et al., 2016, so that its rows are fetched from memory once and then stay in the processor's cache.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from snugfit.compiled import Floats, inner_kernel, kernel
from snugfit.recipes.embeddings.vectors import Matrix
from snugfit.recipes.embeddings.vocabulary import PAD, UNKNOWN, Ids

# CBOW has one input where skip-gram has a window of them, so it keeps its negatives for this many centres.
CENTRES_SHARING_NEGATIVES = 6
CENTRES_FOR_EACH_LOSS = 16  # logarithms are slow, so the loss is that of a sample
_ZERO, _ONE, _HALF, _THIRD, _LARGEST_SCORE = (np.float32(each) for each in (0, 1, 1 / 2, 1 / 3, 16))
_SQUARINGS = 8
_ROOT = np.float32(2**-_SQUARINGS)
# These make Knuth's linear congruential generator for 64 bits.
_MULTIPLIER, _INCREMENT = np.uint64(6364136223846793005), np.uint64(1442695040888963407)


class Job(NamedTuple):
    """What all threads and steps share."""

    vectors: Matrix
    outputs: Matrix  # a word's vector as a centre or a negative
    is_cbow: bool
    left: int
    right: int
    chances: Floats  # for each word, that an occurrence survives subsampling
    noise: Floats  # the cumulative distribution of negatives, which ends with 1
    guide: Ids  # entry k is where `noise` passes k / len(guide), so that a search is short


class Scratch(NamedTuple):
    """One thread's arrays, since compiled code allocates nothing."""

    random: NDArray[np.uint64]
    words: Ids  # of a block after subsampling, with PAD between sentences
    context: Ids
    targets: Ids  # the centre, and then the negatives
    inputs: Matrix
    errors: NDArray[np.float32]  # for each input and target: the label less the prediction, times the rate
    losses: Floats  # their sum, and their number

    @classmethod
    def of(cls, job: Job, negatives: int, block_ids: int, seed: int) -> Self:
        widest = job.left + job.right
        return cls(
            np.array([seed], np.uint64),
            *(np.zeros(size, np.int32) for size in (block_ids, widest, 1 + negatives)),
            np.zeros((widest + 1, job.vectors.shape[1]), np.float32),
            np.zeros(widest * (1 + negatives), np.float32),
            np.zeros(2),
        )


@kernel
def train_blocks(job: Job, scratch: Scratch, blocks: Ids, first_rate: float, last_rate: float) -> None:
    """Each row of `blocks` begins and ends with context, whose words are centres in other rows."""
    words, targets, centres = scratch.words, scratch.targets, 0
    for row in range(len(blocks)):
        rate = np.float32(first_rate + (last_rate - first_rate) * row / len(blocks))
        block, margin = blocks[row], blocks.shape[1] - job.right
        first = _subsample(job, scratch, block, 0, job.left, 0)
        last = _subsample(job, scratch, block, job.left, margin, first)
        count = _subsample(job, scratch, block, margin, len(block), last)
        for place in range(first, last):
            size = 0 if words[place] == PAD else _find_context(job, scratch, place, count)
            if not size:
                continue
            targets[0] = words[place]
            if not job.is_cbow or centres % CENTRES_SHARING_NEGATIVES == 0:
                _draw_negatives(job, scratch)
            _update(job, scratch, size, rate, centres % CENTRES_FOR_EACH_LOSS == 0)
            centres += 1


@inner_kernel
def _uniform(scratch: Scratch) -> float:
    scratch.random[0] = scratch.random[0] * _MULTIPLIER + _INCREMENT
    return np.int64(scratch.random[0] >> np.uint64(11)) * 2.0**-53  # type: ignore[no-any-return]


@inner_kernel
def _subsample(job: Job, scratch: Scratch, block: Ids, start: int, stop: int, count: int) -> int:
    """Adds to the first `count` of `scratch.words`. Windows close over unknown and dropped words."""
    for place in range(start, stop):
        word = block[place]
        scratch.words[count] = max(word, PAD)
        count += (word != UNKNOWN) & ((word <= PAD) | (_uniform(scratch) < job.chances[word]))
    return count


@inner_kernel
def _find_context(job: Job, scratch: Scratch, centre: int, count: int) -> int:
    """Each window is narrowed at random, so that nearer words count for more."""
    share, size = 1 - _uniform(scratch), 0
    for direction, reach in ((-1, job.left), (1, job.right)):
        for distance in range(1, math.ceil(share * reach) + 1):
            place = centre + direction * distance
            if not 0 <= place < count or scratch.words[place] == PAD:
                break
            scratch.context[size] = scratch.words[place]
            size += 1
    return size


@inner_kernel
def _draw_negatives(job: Job, scratch: Scratch) -> None:
    for place in range(1, len(scratch.targets)):
        share = _uniform(scratch)
        word = job.guide[int(share * len(job.guide))]
        while job.noise[word] <= share:
            word += 1
        scratch.targets[place] = word


@inner_kernel
def _add(row: Matrix, factor: np.float32, other: Matrix) -> None:
    for column in range(len(row)):
        row[column] += factor * other[column]


@inner_kernel
def _copy(row: Matrix, factor: np.float32, other: Matrix) -> None:
    for column in range(len(row)):
        row[column] = factor * other[column]


@inner_kernel
def _update(job: Job, scratch: Scratch, size: int, rate: np.float32, notes_loss: bool) -> None:
    """One step of SGD on a window's summed loss. As in word2vec, CBOW gives each word the mean's gradient."""
    context, targets, inputs, errors = scratch.context, scratch.targets, scratch.inputs, scratch.errors
    rows, change = 1 if job.is_cbow else size, inputs[-1]
    share = np.float32(rows / size)
    for place in range(size):
        if place < rows:
            _copy(inputs[place], share, job.vectors[context[place]])
        else:
            _add(inputs[0], share, job.vectors[context[place]])
    _find_errors(job, scratch, rows, rate, notes_loss)
    for row in range(rows):
        _copy(change, errors[row * len(targets)], job.outputs[targets[0]])
        for place in range(1, len(targets)):
            _add(change, errors[row * len(targets) + place], job.outputs[targets[place]])
        for place in range(row, size if job.is_cbow else row + 1):
            _add(job.vectors[context[place]], _ONE, change)
    for place in range(len(targets)):
        for row in range(rows):
            _add(job.outputs[targets[place]], errors[row * len(targets) + place], inputs[row])


@inner_kernel
def _find_errors(job: Job, scratch: Scratch, rows: int, rate: np.float32, notes_loss: bool) -> None:
    targets, errors = scratch.targets, scratch.errors
    for row in range(rows):
        for place in range(len(targets)):
            input, output, score = scratch.inputs[row], job.outputs[targets[place]], _ZERO
            for column in range(len(input)):
                score += input[column] * output[column]
            errors[row * len(targets) + place] = score
            if notes_loss and not (place and targets[place] == targets[0]):
                scratch.losses[0] += np.logaddexp(_ZERO, score if place else -score)
    scratch.losses[1] += rows * notes_loss
    for place in range(rows * len(targets)):
        errors[place] = -rate * _sigmoid(errors[place])
    for row in range(rows):
        errors[row * len(targets)] += rate
        for place in range(1, len(targets)):
            if targets[place] == targets[0]:  # the centre is no negative of itself
                errors[row * len(targets) + place] = 0


@inner_kernel
def _sigmoid(score: np.float32) -> np.float32:
    """Squares a cubic estimate of a root of the exponential. Unlike a call of `exp`, that is vectorised."""
    small = -_ROOT * min(max(score, -_LARGEST_SCORE), _LARGEST_SCORE)
    power = _ONE + small * (_ONE + small * _HALF * (_ONE + small * _THIRD))
    for _ in range(_SQUARINGS):
        power *= power
    return _ONE / (_ONE + power)
