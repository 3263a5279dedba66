"""`torch_baseline.py` with its models under `torch.compile`. It takes the same arguments."""

import torch
import torch_baseline

if __name__ == "__main__":
    for model_class in (torch_baseline.HyTiFRec, torch_baseline.FEDIN):
        model_class.forward = torch.compile(model_class.forward)
        model_class.loss = torch.compile(model_class.loss)
    torch_baseline.main()
