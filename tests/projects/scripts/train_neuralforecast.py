import pandas as pd
import torch
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MQLoss
from neuralforecast.models import MLP, NHITS

common = {"h": 4, "input_size": 8, "batch_size": 2, "windows_batch_size": 16, "max_steps": 12, "val_check_steps": 3}
nhits = NHITS(loss=MQLoss(), mlp_units=[[16, 16]] * 3, dropout_prob_theta=0.1, early_stop_patience_steps=5, **common)
forecaster = NeuralForecast([MLP(hidden_size=16, **common), nhits], freq=1)
forecaster.fit(pd.read_csv("data/sales.csv"), val_size=4)
forecaster.predict().to_csv("forecasts.csv")
forecaster.save("saved", overwrite=True)
curves = [(model.train_trajectories, model.valid_trajectories) for model in forecaster.models]
torch.save({"weights": [model.state_dict() for model in forecaster.models], "curves": curves}, "result.pt")
