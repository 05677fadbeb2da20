"""A seeded random mix of datasets, batch structures and arguments."""

import collections
import dataclasses
import random

import numpy
import torch
from torch.utils.data import IterableDataset, default_collate, get_worker_info

Pair = collections.namedtuple("Pair", "left right")
DTYPES = [torch.uint8, torch.int64, torch.float32, torch.float64, torch.bfloat16, torch.bool, torch.complex64]
LEAVES = ["tensor", "tensor", "large", "transposed", "empty", "array", "numpy scalar", "int", "float", "str", "worker"]


class OwnError(Exception):
    pass


class TwoPartError(Exception):
    def __init__(self, one, other):
        super().__init__(f"{one} {other}")


@dataclasses.dataclass
class Holder:
    contents: object
    note: str


def random_shape(choose, depth=0):
    if depth == 2 or choose.random() < 0.2 + 0.4 * depth:
        return choose.choice(LEAVES), choose.choice(DTYPES)
    kind = choose.choice([dict, collections.OrderedDict, list, tuple, Pair])
    return kind, [random_shape(choose, depth + 1) for _ in range(2 if kind is Pair else choose.randint(1, 3))]


def build(shape, number):
    """Draws from all three generators, so that any difference in seeding shows."""
    kind, inside = shape
    if isinstance(kind, type):
        parts = [build(part, number) for part in inside]
        if issubclass(kind, dict):
            return kind((f"key{index}", part) for index, part in enumerate(parts))
        return Pair(*parts) if kind is Pair else kind(parts)
    if kind == "worker":
        info = get_worker_info()
        return "none" if info is None else f"{info.id} {info.num_workers} {info.seed} {torch.get_num_threads()}"
    return {
        "tensor": lambda: (torch.rand(3, 5) * 9 + number).to(inside),
        "large": lambda: torch.randint(0, 99, (70_000,)).to(inside),
        "transposed": lambda: (torch.rand(4, 3) * 9).to(inside).T,
        "empty": lambda: torch.empty(0, 2, dtype=inside),
        "array": lambda: numpy.random.rand(2, 3).astype("float32"),
        "numpy scalar": lambda: numpy.int16(number),
        "int": lambda: random.getrandbits(40),
        "float": random.random,
        "str": lambda: f"sample\0{number}" * (number % 3 * 3000),
    }[kind]()


@dataclasses.dataclass
class Samples:
    length: int
    shape: tuple
    failures: dict

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        number = int(key[1] if isinstance(key, tuple) else key)
        if number in self.failures:
            raise self.failures[number](*[number] * (2 if self.failures[number] is TwoPartError else 1))
        return build(self.shape, number)


class BatchedSamples(Samples):
    def __getitems__(self, keys):
        return [self[key] for key in reversed(keys)]


class Stream(IterableDataset):
    """Its workers get unequal shares."""

    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        info = get_worker_info()
        return map(self.samples.__getitem__, range(len(self.samples) // (1 + 2 * info.id if info else 1)))


class LazySampler:
    """Draws as it goes, so it shows when the loader asks for each key."""

    def __init__(self, length, make_key):
        self.length, self.make_key = length, make_key

    def __len__(self):
        return self.length

    def __iter__(self):
        return (self.make_key(torch.randint(self.length, (2,))[1]) for _ in range(self.length))


def tuple_key(number):
    return "key", int(number)


def in_holder(samples):
    return Holder(default_collate(samples), "x" * 5000 * len(samples))


def converted(samples):
    return default_collate([torch.rand(20_000) for _ in samples]).double(), samples


def exotic(samples):
    base = torch.rand(6, 8, len(samples) ** 3)
    return {
        "views": [
            base,
            base[1:, ::2],
            base.permute(2, 0, 1),
            base.view(torch.uint8)[2, 1, 1:],
            base[0].expand(2, -1, -1),
        ],
        "fortran": numpy.asfortranarray(numpy.random.rand(3, 4)),
        "sparse": [torch.eye(3).to_sparse(), torch.eye(len(samples)).to_sparse_csr()],
        "packed": torch.nn.utils.rnn.pack_sequence([torch.rand(n + 1) for n in range(len(samples))], False),
        "leaves": [torch.rand(2, requires_grad=True), torch.nn.Parameter(torch.rand(2)), torch.tensor(3)],
    }


class Remembering:
    """Keeps what it collated, which must then not be overwritten."""

    def __init__(self):
        self.earlier = []

    def __call__(self, samples):
        self.earlier.append(default_collate([torch.rand(50) for _ in samples]))
        return self.earlier[-1], [batch.sum() for batch in self.earlier]


def ragged(samples):
    return default_collate([torch.rand(2 + (random.random() < 0.1)) for _ in samples])


def reseed(worker):
    random.seed(worker + random.random())


def arguments_for(seed):
    """Fresh objects, and the same ones for the same seed."""
    choose = random.Random(seed)
    length = choose.choice([0, 1, 7, 20, 33, 33])
    errors = [ValueError, KeyError, OwnError, TwoPartError]
    failures = {choose.randrange(33): choose.choice(errors) for _ in range(choose.choice([0, 0, 3]))}
    dataset = choose.choice([Samples, Samples, BatchedSamples])(length, random_shape(choose), failures)
    arguments = {"dataset": dataset, "batch_size": choose.choice([None, 1, 3, 4, 8])}
    order = choose.choice(["plain", "shuffle", "shuffle", "lazy", "tuples", "batches", "stream", "stream"])
    if order == "stream":
        arguments["dataset"] = Stream(dataset)
    elif order == "batches":
        batches = [[choose.randrange(33) for _ in range(choose.randint(1, 9))] for _ in range(length // 3)]
        arguments.update(batch_size=1, batch_sampler=batches)
    elif order in ("lazy", "tuples"):
        arguments["sampler"] = LazySampler(length, tuple_key if order == "tuples" else torch.as_tensor)
    else:
        arguments["shuffle"] = order == "shuffle"  # which, for no samples, both must refuse
    if arguments["batch_size"] is not None:
        arguments["drop_last"] = order != "batches" and choose.random() < 0.3
        arguments["collate_fn"] = choose.choice(
            [None] * 4 + [list, in_holder, converted, exotic, Remembering(), ragged]
        )
    if choose.random() < 0.3:
        arguments["generator"] = torch.Generator().manual_seed(seed)
    if workers := choose.choice([0, 1, 2, 2, 3]):
        arguments.update(
            num_workers=workers,
            prefetch_factor=choose.choice([None, 1, 3]),
            persistent_workers=choose.random() < 0.5,
            worker_init_fn=choose.choice([None, reseed]),
        )
    return arguments


def breaks_for(seed):
    """After how many batches each epoch is left."""
    arguments, choose = arguments_for(seed), random.Random(-seed)
    # How far PyTorch's own workers have read a stream by then depends on their timing.
    may_break = not (arguments.get("persistent_workers") and isinstance(arguments["dataset"], Stream))
    return [choose.choice([None, 1, 3]) if may_break else None, None]
