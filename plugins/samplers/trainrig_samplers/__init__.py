"""Class-balanced and metric-learning samplers. Each is a function of (seed, epoch)."""

from typing import Literal

from pydantic import Field, PositiveInt

from trainrig import Component, Options, hookimpl

API_VERSION = 1


class BalanceOptions(Options):
    n_labels: int = Field(gt=1, description="Labels in a batch, or in each of its categories")
    n_instances: int = Field(gt=1, description="Items of each label")


class CategoryOptions(BalanceOptions):
    n_categories: PositiveInt = Field(description="Categories in a batch")
    resample_labels: bool = Field(False, description="Repeat labels where a category has fewer than n_labels")
    weight_categories: bool = Field(True, description="Draw categories in proportion to their labels")


class DistinctCategoryOptions(BalanceOptions):
    n_categories: PositiveInt = Field(description="Categories in a batch")
    epoch_size: PositiveInt = Field(description="Batches in an epoch")


class ClassBalanceOptions(Options):
    mode: Literal["downsampling", "upsampling"] | PositiveInt = Field(
        "downsampling",
        description="Items of each class: as many as the smallest has, the largest, or a count",
    )


class IncrementalOptions(Options):
    old_classes: list[int | str] = Field(min_length=1, description="Labels that the model knows")
    new_classes: list[int | str] = Field(min_length=1, description="Labels that it is to learn")


class MiniEpochOptions(Options):
    length: PositiveInt = Field(description="Items in an epoch")
    shuffle: bool = Field(True, description="A new order for each pass over the data")


@hookimpl
def trainrig_samplers() -> list[Component]:
    return [
        Component(
            "balance",
            "trainrig_samplers.balance:BalanceSampler",
            BalanceOptions,
            "P labels by K instances in every batch",
        ),
        Component(
            "category_balance",
            "trainrig_samplers.categories:CategoryBalanceSampler",
            CategoryOptions,
            "C categories by P labels by K instances in every batch",
        ),
        Component(
            "distinct_category_balance",
            "trainrig_samplers.categories:DistinctCategoryBalanceSampler",
            DistinctCategoryOptions,
            "Likewise, using each category's labels up before any repeats",
        ),
        Component(
            "class_balance",
            "trainrig_samplers.classes:ClassBalanceSampler",
            ClassBalanceOptions,
            "Equally many items of every class",
        ),
        Component(
            "class_incremental",
            "trainrig_samplers.classes:ClassIncrementalSampler",
            IncrementalOptions,
            "Old and new classes in every batch, the new ones overrepresented",
        ),
        Component(
            "mini_epoch",
            "trainrig_samplers.mini_epoch:MiniEpochSampler",
            MiniEpochOptions,
            "The next slice of the data, so that several epochs make one pass",
        ),
    ]
