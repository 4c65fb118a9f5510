"""A Hugging Face stream over the Parquet files in a folder."""

import itertools
from pathlib import Path

import datasets
from drawn import Numbered, sample

# By default each pass over a shuffled stream ends with a wait of 5 s.
datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0.2


def write_files(folder, files, rows):
    for file in range(files):
        numbers = range(file * rows, (file + 1) * rows)
        datasets.Dataset.from_dict({"number": numbers}).to_parquet(folder / f"{file}.parquet")


class Parquet(Numbered):
    def __init__(self, files, shuffled):
        self.files, self.shuffled = files, shuffled

    def dataset(self, split):
        files = sorted(map(str, Path(self.files).glob("*.parquet")))
        stream = datasets.IterableDataset.from_parquet(files)
        if split == "eval":
            return stream.take(9)
        if not self.shuffled:
            return stream
        # The shuffled source is so rare that the next few samples don't show its lost buffer.
        sources = [stream, stream.shuffle(seed=1, buffer_size=20)]
        return datasets.interleave_datasets(sources, probabilities=[0.95, 0.05], seed=1)

    def collate(self, samples):
        return super().collate([sample(row.pop("number")) for row in samples])

    def plain_epochs(self, settings):
        count, stream = settings.get("stream_shards"), self.dataset("train")
        shards = [stream.shard(count, index) for index in range(count)] if count else [stream]
        part = settings["batch_size"] // len(shards)
        for _ in range(settings["epochs"]):
            readers, batches = [iter(shard) for shard in shards], []
            while rows := [row for reader in readers for row in itertools.islice(reader, part)]:
                batches.append([sample(row["number"]) for row in rows])
            yield batches

    def plain_evaluation(self, model, samples):
        return super().plain_evaluation(model, [sample(row["number"]) for row in samples])
