"""Writes tiny data sets, in the layouts that the libraries read. Each takes a folder and a NumPy generator."""

import numpy as np
import pandas as pd
import rasterio
from PIL import Image
from rasterio.transform import from_origin


def _save(file, pixels):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(file)


def _save_raster(file, bands, west=0):
    file.parent.mkdir(parents=True, exist_ok=True)
    count, height, width = bands.shape
    place = {"crs": "EPSG:3857", "transform": from_origin(west, 30 * height, 30, 30)}
    with rasterio.open(file, "w", "GTiff", width, height, count, dtype=bands.dtype, **place) as raster:
        raster.write(bands)


def photos(folder, random):
    """Eight classes, each a noisy colour, with a table of them."""
    rows = []
    for label, colour in enumerate(random.uniform(100, 156, (8, 3))):
        for split, count in (("train", 4), ("validation", 3)):
            for index in range(count):
                file = folder / split / str(label) / f"{index}.png"
                _save(file, colour + random.normal(0, 10, 3) + random.normal(0, 30, (32, 32, 3)))
                roles = {"is_query": True, "is_gallery": True} if split == "validation" else {}
                rows.append({"path": file, "label": label, "split": split, **roles})
    pd.DataFrame(rows).to_csv(folder / "photos.csv", index=False)


def parts(folder, random):
    """Grey surfaces, some with a bright flaw and its mask."""
    for kind, count in (("good", 12), ("good_test", 6), ("flawed", 6)):
        for index in range(count):
            pixels = random.normal(120, 10, (32, 32, 3))
            if kind == "flawed":
                mask = np.zeros((32, 32))
                top, left = random.integers(0, 24, 2)
                mask[top : top + 8, left : left + 8] = 255
                pixels += mask[..., None] / 3
                _save(folder / "masks" / f"{index}.png", mask)
            _save(folder / kind / f"{index}.png", pixels)


def landsat_scenes(folder, random):
    """Five scenes of nine bands with cloud masks, named as in L7 Irish."""
    for row in range(5):
        mask = random.choice(np.array([0, 64, 128, 192, 255], "uint8"), (1, 4, 4)).repeat(8, 1).repeat(8, 2)
        image = (mask / 2 + random.uniform(0, 120, (9, 32, 32))).astype("uint8")
        _save_raster(folder / f"L71001{row:03}_{row:03}20010101.TIF", image, west=2000 * row)
        _save_raster(folder / f"L7_p1_r{row}_newmask2015.TIF", mask, west=2000 * row)


def sentinel_patches(folder, random):
    """Patches of thirteen bands in three classes, laid out as in EuroSAT."""
    images = folder / "ds/images/remote_sensing/otherDatasets/sentinel_2/tif"
    for split, count in (("train", 16), ("val", 6), ("test", 7)):
        names = []
        for index in range(count):
            label = index % 3
            kind = ("Forest", "Pasture", "River")[label]
            names.append(f"{kind}_{split}{index}")
            bands = random.uniform(0, 1500, (13, 16, 16)) + 400 * label
            _save_raster(images / kind / f"{names[-1]}.tif", bands.astype("uint16"))
        (folder / f"eurosat-{split}.txt").write_text("".join(f"{name}.jpg\n" for name in names))


def sales(folder, random):
    """Eight seasonal series of forty days."""
    days = np.arange(40)
    series = [
        pd.DataFrame({"unique_id": f"shop{shop}", "ds": days, "y": 9 + np.sin(days + shop) + random.normal(0, 0.2, 40)})
        for shop in range(8)
    ]
    pd.concat(series).to_csv(folder / "sales.csv", index=False)


def molecules(folder, random):
    """Chains with a group at the end, and a property that grows with the chain."""
    chains = ["C" * length + end for length in range(1, 11) for end in ("O", "N", "Cl", "C(=O)O", "c1ccccc1")]
    table = pd.DataFrame({"smiles": random.permutation(chains)})
    table["y"] = table.smiles.str.count("C") + random.normal(0, 0.3, len(table))
    table["split"] = ["train"] * 32 + ["val"] * 8 + ["test"] * 10
    table.to_csv(folder / "molecules.csv", index=False)


def customers(folder, random):
    """Tables of two numbers, a category and a class."""
    for split, count in (("train", 32), ("val", 12), ("test", 11)):
        table = pd.DataFrame(random.normal(size=(count, 2)), columns=["age", "income"])
        table["region"] = random.choice(["north", "south", "west"], count)
        table["leaves"] = np.where(table.age + table.income > 0, "yes", "no")
        table.to_csv(folder / f"{split}.csv", index=False)
