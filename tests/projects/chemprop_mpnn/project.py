import numpy as np
import pandas as pd
from chemprop.data import MoleculeDatapoint, MoleculeDataset, build_dataloader


def molecules(split, shuffle=False):
    table = pd.read_csv("data/molecules.csv")
    rows = table[table.split == split].itertuples()
    dataset = MoleculeDataset([MoleculeDatapoint.from_smi(row.smiles, np.array([row.y])) for row in rows])
    # With a seed, the shuffling is that of chemprop's own SeededSampler.
    return build_dataloader(dataset, batch_size=8, shuffle=shuffle, seed=0)
