import project  # noqa: F401 (the config names its classes)
from lightning.pytorch.cli import LightningCLI

if __name__ == "__main__":
    LightningCLI()
